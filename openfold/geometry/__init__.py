"""Rotations, rigid frames, torsions and atom layouts, always in full precision."""
