"""How the losses that visit every pair of atoms divide their work."""

from torch import Tensor

# A CPU wants a tile that stays in cache; an accelerator wants few, large kernels.
CPU_PAIRS = 2**18
ACCELERATOR_PAIRS = 2**22


def row_tiles(rows: int, pairs_per_row: int, like: Tensor) -> list[slice]:
    budget = CPU_PAIRS if like.device.type == "cpu" else ACCELERATOR_PAIRS
    step = max(1, budget // max(1, pairs_per_row))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
