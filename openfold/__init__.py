"""AlphaFold2, trainable, in PyTorch."""

__version__ = "0.1.0"
