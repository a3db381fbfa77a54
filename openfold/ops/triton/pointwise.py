"""The steps of `ops/portable/steps.py` as Triton kernels, with the same arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from openfold.ops.portable.layer_norm import Affine
from openfold.ops.portable.steps import Factors, new_rows
from openfold.ops.triton.launch import Operand, Strided, launch

# A program's cells: few enough to stay in the registers of 8 warps.
_CELLS, _WARPS = 4096, 8
# 64 positions or channels fill a cache line in 16 bits, whichever of the two is contiguous.
_LINE = 64
MAX_NORMED_CHANNELS = _CELLS


class _Grid(NamedTuple):
    shape: tuple[int, ...]
    block: int  # positions
    width: int  # channels

    @classmethod
    def over(cls, x: Tensor, widest: int) -> "_Grid":
        width = min(widest, 1 << (x.shape[-1] - 1).bit_length())
        return cls((1, 1, *x.shape)[-4:], min(_LINE, _CELLS // width), width)

    @property
    def blocks(self) -> int:
        return self.shape[0] * self.shape[1] * -(-self.shape[2] // self.block)

    def new_sums(self, like: Tensor, *shape: int) -> Strided:
        """One partial sum for each block, of one or two parts."""
        sums = like.new_empty(self.blocks, *shape, dtype=torch.float32)
        return Strided(sums, (sums.stride(0), self.shape[-1], 1))

    def cells(self, *tensors: Tensor | None) -> list[Operand]:
        """With the strides of activations, even if they come as rows."""
        _, rows, length, _ = self.shape

        def spread(step: int, channel: int) -> tuple[int, ...]:
            return rows * length * step, length * step, step, channel

        return [x if x is None or x.ndim == 4 else Strided(x, spread(*x.stride())) for x in tensors]

    def factors(self, factors: Factors) -> list[Operand]:
        gate, active = self.cells(factors.gate, factors.active)
        by_position, draws = factors.by_position, factors.draws
        return [
            gate,
            None if by_position is None else Strided(by_position, (*by_position.stride(), 0)),
            None if draws is None else Strided(draws, (draws.stride(0), 0, *draws.stride()[2:])),
            active,
        ]

    def launch(self, name: str, tensors: list[Operand], *scalars: Any) -> None:
        _, rows, length, channels = self.shape
        programs = self.blocks * -(-channels // self.width)
        sizes = {"CHANNELS": channels, "BLOCK": self.block, "WIDTH": self.width}
        path = f"pointwise_kernels.{name}"
        launch(path, programs, tensors, *scalars, rows, length, **sizes, num_warps=_WARPS)


def normalize(x: Tensor, norm: Affine, eps: float) -> Tensor:
    grid, out = _Grid.over(x, MAX_NORMED_CHANNELS), new_rows(x)
    grid.launch("normalize", [x, *norm, *grid.cells(out)], eps)
    return out


def normalize_backward(
    d_out: Tensor, x: Tensor, norm: Affine, eps: float, carried: Tensor | None
) -> tuple[Tensor, Tensor]:
    grid = _Grid.over(x, MAX_NORMED_CHANNELS)
    d_x, sums = torch.empty_like(x), grid.new_sums(x, 2, x.shape[-1])
    grid.launch("normalize_backward", [*grid.cells(d_out), x, norm.weight, carried, d_x, sums], eps)
    return d_x, sums.tensor.sum(0)


def combine(out: Tensor, x: Tensor | None, update: Tensor, factors: Factors) -> None:
    grid = _Grid.over(out, _LINE)
    tensors = [*grid.cells(out, x, update), *grid.factors(factors)]
    grid.launch("combine", tensors, factors.rate, factors.scale)


def combine_backward(
    d_out: Tensor, d_update: Tensor, d_gate: Tensor | None, update: Tensor | None, factors: Factors
) -> Tensor:
    grid = _Grid.over(d_out, _LINE)
    sums = grid.new_sums(d_out, d_out.shape[-1] * (1 if d_gate is None else 2))
    tensors = [*grid.cells(d_out, d_update, d_gate), sums, *grid.cells(update)]
    grid.launch("combine_backward", tensors + grid.factors(factors), factors.rate, factors.scale)
    return sums.tensor.sum(0)
