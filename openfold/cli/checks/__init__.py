"""The commands that check a machine or a run."""
