"""The training losses, one value per sample."""
