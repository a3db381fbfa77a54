"""The fast back end: whole sublayers in tiles, which keep only their input for backward."""
