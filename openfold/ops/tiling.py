"""Cutting work into tiles whose size suits the hardware."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from openfold.ops.policy import ExecutionPolicy

# On a CPU a tile should stay in the cache from one operation to the next, and under the size at
# which the allocator maps fresh pages. On a GPU it should dwarf the cost of launching a kernel.
CPU_TILE_BYTES_PER_THREAD = 4 << 20
CPU_MAX_TILE_BYTES = 24 << 20
GPU_TILE_BYTES = 256 << 20
_THREADS_AT_IMPORT = torch.get_num_threads()  # asking inside a compiled block breaks its graph

Tile = tuple[slice, slice]  # samples, rows


def tile_bytes(device: torch.device) -> int:
    """The size to aim for in a tile's widest intermediate."""
    if device.type == "cpu":
        threads = _THREADS_AT_IMPORT if torch.compiler.is_compiling() else torch.get_num_threads()
        return min(CPU_TILE_BYTES_PER_THREAD * threads, CPU_MAX_TILE_BYTES)
    return GPU_TILE_BYTES


def one_batch_axis(x: Tensor, trailing: int) -> Tensor:
    """Reshape any number of leading axes, none included, into exactly one."""
    return x if x.ndim == trailing + 1 else x.reshape(-1, *x.shape[x.ndim - trailing :])


def even_slices(total: int, most: int) -> list[slice]:
    """Cut `total` items into as few runs of at most `most` as possible, of about equal length."""
    count = max(1, int(-(-total // most)))
    return [slice(index * total // count, (index + 1) * total // count) for index in range(count)]


class Tiling(NamedTuple):
    """A number of rows if the user gave one, and otherwise a size in bytes."""

    fixed_rows: int | None
    size: int
    first_only: bool = False

    def rows(self, row_bytes: int) -> int:
        return self.fixed_rows or max(1, self.size // max(1, row_bytes))

    def runs(self, x: Tensor, total: int, most: int) -> list[slice]:
        runs = even_slices(total, most)
        return runs[:2] if self.first_only and isinstance(x, FakeTensor) else runs

    def tiles(self, x: Tensor, width: int) -> list[Tile]:
        """Tile [batch, rows, length, channel] work that needs `width` values for each position.

        A tile is several whole samples or some rows of one, so its memory is in one piece.
        """
        batch, rows, length = x.shape[:3]
        most = self.rows(length * width * x.element_size())
        if most >= rows:
            return [(run, slice(None)) for run in self.runs(x, batch, most // max(1, rows))]
        runs = self.runs(x, rows, most)
        return [(slice(sample, sample + 1), run) for sample in range(batch) for run in runs]


def tiling_for(policy: ExecutionPolicy, device: torch.device) -> Tiling:
    return Tiling(
        policy.chunk_size, policy.tile_bytes or tile_bytes(device), policy.first_tiles_only
    )
