"""The steps of `ops/portable/steps.py` as Triton kernels, with the same arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from openfold.ops.portable.layer_norm import Affine
from openfold.ops.portable.steps import Factors
from openfold.ops.triton.launch import launch

# A program's cells: few enough to stay in the registers of 8 warps.
_CELLS, _WARPS = 4096, 8
# 64 positions or channels fill a cache line in 16 bits, whichever of the two is contiguous.
_LINE = 64
MAX_NORMED_CHANNELS = _CELLS


class _Grid(NamedTuple):
    shape: torch.Size
    block: int  # positions
    width: int  # channels

    @classmethod
    def over(cls, x: Tensor, widest: int) -> "_Grid":
        width = min(widest, 1 << (x.shape[-1] - 1).bit_length())
        return cls(x.shape, min(_LINE, _CELLS // width), width)

    @property
    def blocks(self) -> int:
        return self.shape[0] * self.shape[1] * -(-self.shape[2] // self.block)

    def new_sums(self, like: Tensor, parts: int) -> Tensor:
        return like.new_empty(self.blocks, parts, self.shape[-1], dtype=torch.float32)

    def launch(self, name: str, tensors: list[Tensor | None], *scalars: Any) -> None:
        _, rows, length, channels = self.shape
        programs = self.blocks * -(-channels // self.width)
        sizes = {"CHANNELS": channels, "BLOCK": self.block, "WIDTH": self.width}
        path = f"pointwise_kernels.{name}"
        launch(path, programs, tensors, *scalars, rows, length, **sizes, num_warps=_WARPS)


def normalize(x: Tensor, norm: Affine, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _Grid.over(x, MAX_NORMED_CHANNELS).launch("normalize", [x, *norm, out], eps)
    return out


def normalize_backward(
    d_out: Tensor, x: Tensor, norm: Affine, eps: float, carried: Tensor | None
) -> tuple[Tensor, Tensor]:
    grid = _Grid.over(x, MAX_NORMED_CHANNELS)
    d_x, sums = torch.empty_like(x), grid.new_sums(x, 2)
    grid.launch("normalize_backward", [d_out, x, norm.weight, carried, d_x, sums], eps)
    return d_x, sums.sum(0)


def _operands(factors: Factors, shape: torch.Size) -> list[Tensor | None]:
    gate, by_position, draws, active = factors[:4]
    return [
        gate,
        None if by_position is None else by_position[..., None].expand(shape),
        None if draws is None else draws.expand(shape),
        active,
    ]


def combine(out: Tensor, x: Tensor | None, update: Tensor, factors: Factors) -> None:
    tensors = [out, x, update, *_operands(factors, out.shape)]
    _Grid.over(out, _LINE).launch("combine", tensors, factors.rate, factors.scale)


def combine_backward(
    d_out: Tensor, d_update: Tensor, d_gate: Tensor | None, update: Tensor | None, factors: Factors
) -> Tensor:
    grid = _Grid.over(d_out, _LINE)
    sums = grid.new_sums(d_out, 1 if d_gate is None else 2)
    tensors = [d_out, d_update, d_gate, sums, update, *_operands(factors, d_out.shape)]
    grid.launch("combine_backward", tensors, factors.rate, factors.scale)
    return sums.sum(0)
