"""AlphaFold2, trainable, in PyTorch."""

import os as _os

from openfold.compat.finder import install as _install_finder

__version__ = "0.1.0"

# By default an OpenMP thread spins for milliseconds while it waits. If another process takes a
# core, it spins on the one that the thread it waits for needs, at every op. Here it spins for about
# as long as a sleep would cost. OpenMP reads this once, when torch is imported.
if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & set(_os.environ):
    _os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="1000")

_install_finder()
