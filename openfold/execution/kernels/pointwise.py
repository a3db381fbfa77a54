"""Sublayers that treat each position alone: transitions and normalised projections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from openfold.execution.kernels.buffers import empty_like
from openfold.execution.kernels.kernel import Gradients, Kernel
from openfold.execution.kernels.layers import Layer, aten, flat


@dataclass(frozen=True)
class TransitionKernel(Kernel):
    def forward(self, inputs: Sequence[Any], layers: Sequence[Layer]) -> Tensor:
        (x,), (norm, expand, contract) = inputs, layers
        out = self.new_output(x)
        for tile in self.tiling.tiles(x, expand.weight.shape[0]):
            hidden = expand.linear(norm.normalize(flat(x[tile]))[0]).relu_()
            self.write_output(out, x, tile, contract.linear(hidden), None)
        return out

    def backward(self, d_out: Tensor, inputs: Sequence[Any], layers: Sequence[Layer]) -> Gradients:
        (x,), (norm, expand, contract) = inputs, layers
        d_x = empty_like(x)
        for tile in self.tiling.tiles(x, expand.weight.shape[0]):
            rows = flat(x[tile])
            normed, moments = norm.normalize(rows)
            hidden = expand.linear(normed).relu_()
            d_hidden = contract.linear_backward(flat(d_out[tile]), hidden)
            d_hidden = aten.threshold_backward(d_hidden, hidden, 0)
            d_normed = expand.linear_backward(d_hidden, normed)
            d_rows = norm.normalize_backward(d_normed, rows, moments)
            self.write_input_gradient(d_x, d_out, tile, d_rows)
        return (d_x,)


@dataclass(frozen=True)
class ProjectionKernel(Kernel):
    """LayerNorm, then a linear layer to a few channels."""

    def output_shape(self, inputs: Sequence[Any], weights: Sequence[Any]) -> Sequence[int]:
        return (*inputs[0].shape[:-1], weights[2].shape[0])

    def forward(self, inputs: Sequence[Any], layers: Sequence[Layer]) -> Tensor:
        (x,), (norm, linear) = inputs, layers
        out = x.new_empty((*x.shape[:-1], linear.weight.shape[0]))
        for tile in self.tiling.tiles(x, 2 * x.shape[-1]):
            self.write_output(out, x, tile, linear.linear(norm.normalize(flat(x[tile]))[0]), None)
        return out

    def backward(self, d_out: Tensor, inputs: Sequence[Any], layers: Sequence[Layer]) -> Gradients:
        (x,), (norm, linear) = inputs, layers
        d_x = empty_like(x)
        for tile in self.tiling.tiles(x, 2 * x.shape[-1]):
            rows = flat(x[tile])
            normed, moments = norm.normalize(rows)
            d_normed = linear.linear_backward(flat(d_out[tile]), normed)
            d_rows = norm.normalize_backward(d_normed, rows, moments)
            self.write_input_gradient(d_x, d_out, tile, d_rows)
        return (d_x,)
