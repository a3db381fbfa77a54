"""Joining chains into a complex: ids, MSA pairing and the merged alignment."""
