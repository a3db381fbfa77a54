"""How the losses that visit every pair of atoms divide their work."""

from torch import Tensor
from torch._subclasses import FakeTensor

# A CPU wants a tile that stays in cache; an accelerator wants few, large kernels.
CPU_PAIRS = 2**18
ACCELERATOR_PAIRS = 2**22


def row_tiles(rows: int, pairs_per_row: int, like: Tensor) -> list[slice]:
    budget = CPU_PAIRS if like.device.type == "cpu" else ACCELERATOR_PAIRS
    step = max(1, budget // max(1, pairs_per_row))
    tiles = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    # A memory plan has no values to compute, and has seen the peak by the second tile.
    return tiles[:2] if isinstance(like, FakeTensor) else tiles
