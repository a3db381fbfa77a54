"""The commands that get the data ready."""
