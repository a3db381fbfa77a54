"""What is done to a built model: fusions, tiles, recomputation and compiling."""
