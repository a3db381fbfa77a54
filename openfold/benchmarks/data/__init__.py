"""How fast, and in how much memory, files become batches."""
