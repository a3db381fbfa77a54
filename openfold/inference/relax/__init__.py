"""Restrained Amber relaxation of predicted structures. Needs the `relax` extra."""
