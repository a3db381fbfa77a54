"""Sequence and template searches that fill alignment folders."""
