"""The outer product mean, a few residues at a time, so that its c² channels never exist whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openfold.ops.matmul import add_matmul_, matmul
from openfold.ops.precision import at_least_fp32
from openfold.ops.tiled.kernel import Gradients, Kernel
from openfold.ops.tiled.layers import Layer, flat
from openfold.ops.tiling import Tile


def _outer(a: Tensor, b_by_channel: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
    """The tile's part of `a`, and its outer products as [samples * rows, c * c, res].

    With the residues of `b` last, a plain matmul gives this layout and no transposed copy is due.
    """
    left = a[tile[0], :, tile[1]].flatten(2)
    outer = matmul(left.mT, b_by_channel[tile[0]])
    return left, outer.view(-1, a.shape[-1] ** 2, a.shape[2])


@dataclass(frozen=True)
class OuterProductKernel(Kernel):
    """Inputs: a, b, and the scales of the product and of the bias.

    The pair representation passes through backward unchanged, so it is not an input to keep.
    """

    def output_shape(self, inputs: Sequence[Any], weights: Sequence[Any]) -> Sequence[int]:
        return (*inputs[2].shape[:-1], weights[0].shape[0])

    def forward(self, inputs: Sequence[Any], layers: Sequence[Layer]) -> Tensor:
        (a, b, outer_scale, bias_scale, *pair), (output,) = inputs, layers
        b_by_channel = b.mT.flatten(2)
        shape = (*outer_scale.shape[:-1], output.weight.shape[0])
        out = self.new_output(pair[0]) if self.residual else a.new_empty(shape)
        for tile in self.tiling.tiles(out, a.shape[-1] ** 2):
            outer = _outer(a, b_by_channel, tile)[1]
            update = matmul(outer.mT, output.weight.T.expand(len(outer), -1, -1))
            update = update.view(out[tile].shape).mul_(outer_scale[tile])
            if output.bias is not None:
                update.addcmul_(bias_scale[tile], output.bias)
            self.write_output(out, pair[0] if pair else out, tile, update, None)
        return out

    def backward(self, d_out: Tensor, inputs: Sequence[Any], layers: Sequence[Layer]) -> Gradients:
        (a, b, outer_scale, bias_scale), (output,) = inputs, layers
        b_by_channel = b.mT.flatten(2)
        exact = at_least_fp32(a.dtype)
        d_a, d_b = a.new_empty(a.shape), torch.zeros_like(b_by_channel, dtype=exact)
        for tile in self.tiling.tiles(d_out, a.shape[-1] ** 2):
            samples, rows = tile
            left, outer = _outer(a, b_by_channel, tile)
            d_update = (d_out[tile] * outer_scale[tile]).flatten(0, 1)
            if output.trained:
                d_bias = flat(d_out[tile] * bias_scale[tile]).sum(0, dtype=exact)
                output.add_gradients(matmul(d_update.mT, outer.mT).sum(0, dtype=exact), d_bias)
            d_outer = matmul(output.weight.T.expand(len(outer), -1, -1), d_update.mT)
            d_outer = d_outer.view(len(left), left.shape[-1], -1)
            d_left = matmul(b_by_channel[samples], d_outer.mT)
            d_a[samples, :, rows] = d_left.unflatten(-1, (-1, a.shape[-1]))
            add_matmul_(d_b[samples], left, d_outer)
        return d_a, d_b.unflatten(-1, (b.shape[-1], -1)).mT, None, None
