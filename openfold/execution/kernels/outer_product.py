"""The outer product mean in square tiles of residue pairs, so its c² channels never exist whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from openfold.execution.kernels.buffers import empty
from openfold.execution.kernels.kernel import Gradients, Kernel
from openfold.execution.kernels.layers import Layer, flat
from openfold.ops.matmul import add_matmul_, matmul
from openfold.ops.precision import at_least_fp32

Square = tuple[slice, slice, slice]  # samples, rows, columns


def _sides(a: Tensor, b: Tensor, square: Square) -> tuple[Tensor, Tensor]:
    """Views of the square's residues as [samples, seq, residues * c]."""
    samples, rows, columns = square
    return a[samples, :, rows].flatten(2), b[samples, :, columns].flatten(2)


def _outer(left: Tensor, right: Tensor, width: int) -> Tensor:
    """The outer products, summed over the sequences, as [position, c * c]."""
    outer = matmul(left.mT, right).view(len(left), -1, width, right.shape[-1] // width, width)
    return outer.transpose(2, 3).reshape(-1, width * width)


@dataclass(frozen=True)
class OuterProductKernel(Kernel):
    """Inputs: a, b, the scales of the product and of the bias, and to work in place, the pairs."""

    def output_shape(self, inputs: Sequence[Any], weights: Sequence[Any]) -> Sequence[int]:
        return (*inputs[2].shape[:-1], weights[0].shape[0])

    def _squares(self, a: Tensor, b: Tensor) -> list[Square]:
        (batch, _, rows, width), residues = a.shape, b.shape[2]
        pairs = self.tiling.rows(width * width * a.element_size())
        if self.tiling.fixed_rows:
            pairs *= residues
        if pairs >= rows * residues:
            runs = self.tiling.runs(a, batch, pairs // (rows * residues))
            return [(samples, slice(None), slice(None)) for samples in runs]
        down, across = (self.tiling.runs(a, n, math.isqrt(int(pairs))) for n in (rows, residues))
        return [(slice(n, n + 1), i, j) for n in range(batch) for i in down for j in across]

    def forward(self, inputs: Sequence[Any], layers: Sequence[Layer]) -> Tensor:
        (a, b, outer_scale, bias_scale, *pair), (output,) = inputs, layers
        shape = (*outer_scale.shape[:-1], output.weight.shape[0])
        out = self.new_output(pair[0]) if pair else empty(shape, a)
        for square in self._squares(a, b):
            update = output.product(_outer(*_sides(a, b, square), a.shape[-1]))
            update = update.view(out[square].shape).mul_(outer_scale[square])
            if output.bias is not None:
                update.addcmul_(bias_scale[square], output.bias)
            self.write_output(out, pair[0] if pair else out, square, update, None)
        return out

    def backward(self, d_out: Tensor, inputs: Sequence[Any], layers: Sequence[Layer]) -> Gradients:
        (a, b, outer_scale, bias_scale), (output,) = inputs, layers
        width, exact = a.shape[-1], at_least_fp32(a.dtype)
        d_a, d_b = a.new_zeros(a.shape, dtype=exact), b.new_zeros(b.shape, dtype=exact)
        for square in self._squares(a, b):
            left, right = _sides(a, b, square)
            d_update = d_out[square] * outer_scale[square]
            if output.trained:
                output.learn_weight(flat(d_update), _outer(left, right, width))
                d_bias = flat(d_out[square] * bias_scale[square]).sum(0, dtype=exact)
                output.add_gradients(None, d_bias)
            d_outer = output.input_gradient(flat(d_update)).view(*d_update.shape[:3], width, width)
            d_outer = d_outer.transpose(2, 3).reshape(len(left), left.shape[-1], -1)
            d_left, d_right = _sides(d_a, d_b, square)
            add_matmul_(d_left, right, d_outer.mT)
            add_matmul_(d_right, left, d_outer)
        return d_a, d_b, None, None
