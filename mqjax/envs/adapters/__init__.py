"""Other libraries' environments, as pure functions that never reset."""
