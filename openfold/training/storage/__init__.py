"""What a run stores in its folder, and reading it back."""
