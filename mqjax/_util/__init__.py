"""Checks of input, spelling, units and files. Nothing here knows of reinforcement learning."""
