"""Residue constants and protein records. Nothing here imports torch."""
