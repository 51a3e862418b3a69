"""Q-functions: linear ones, networks, and their files."""
