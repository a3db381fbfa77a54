"""AlphaFold2, trainable, in PyTorch."""

from openfold.compat.finder import install as _install_finder

__version__ = "0.1.0"

_install_finder()
