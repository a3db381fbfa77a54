"""What the tiled sublayers share: the residual connection, and their place in autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openfold.execution.kernels.arguments import Affine
from openfold.execution.kernels.buffers import empty_like
from openfold.execution.kernels.layers import Layer, flat, write
from openfold.ops.attention import refuse_second_derivatives
from openfold.ops.precision import without_autocast
from openfold.ops.tiling import Tile, Tiling
from openfold.tracing import unaliased

Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Kernel:
    """A sublayer with a hand-written backward that needs nothing but the sublayer's inputs.

    `inputs` are tensors or None. The first is [batch, rows, length, channel] and sets the dtype.
    """

    tiling: Tiling
    residual: bool
    overwrite: bool

    def forward(self, inputs: Sequence[Any], layers: Sequence[Layer]) -> Tensor:
        raise NotImplementedError

    def backward(self, d_out: Tensor, inputs: Sequence[Any], layers: Sequence[Layer]) -> Gradients:
        """Return a gradient for each input, and leave the parameters' gradients in `layers`."""
        raise NotImplementedError

    def output_shape(self, inputs: Sequence[Any], weights: Sequence[Any]) -> Sequence[int]:
        return inputs[0].shape

    def new_output(self, x: Tensor) -> Tensor:
        return x if self.overwrite else empty_like(x)

    def write_output(
        self, out: Tensor, x: Tensor, tile: tuple[slice, ...], update: Tensor, keep: Tensor | None
    ) -> None:
        target = out[tile]
        update = update.view(target.shape)
        if not self.residual:
            target.copy_(update)
        elif keep is None:
            write(target, torch.add, x[tile], update)
        else:
            write(target, torch.addcmul, x[tile], update, keep[tile[0]])

    def update_gradient(self, d_out: Tensor, tile: Tile, keep: Tensor | None) -> Tensor:
        return flat(d_out[tile] if keep is None else d_out[tile] * keep[tile[0]])

    def write_input_gradient(self, d_x: Tensor, d_out: Tensor, tile: Tile, part: Tensor) -> None:
        self.write_output(d_x, d_out, tile, part, None)


def _layers(weights: Sequence[Any], dtype: torch.dtype, wanted: Sequence[bool]) -> list[Layer]:
    return [
        Layer(weights[i], weights[i + 1], dtype, trained=wanted[i] or wanted[i + 1])
        for i in range(0, len(weights), 2)
    ]


def _forward(kernel: Kernel, inputs: Sequence[Any], weights: Sequence[Any]) -> Tensor:
    with without_autocast(inputs[0].device):
        return kernel.forward(inputs, _layers(weights, inputs[0].dtype, [False] * len(weights)))


class _Backward(torch.autograd.Function):
    """Saves the inputs and owns the gradient, but yields only a placeholder.

    Checkpointing stops recomputing once the last tensor is saved. Saving before the work is done
    therefore spares it the last sublayer of every checkpoint.
    """

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, count: int, *tensors: Any) -> Tensor:
        ctx.kernel, ctx.count = kernel, count
        ctx.save_for_backward(*tensors)
        shape = kernel.output_shape(tensors[:count], tensors[count:])
        return tensors[0].new_empty(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        inputs, weights = tensors[: ctx.count], tensors[ctx.count :]
        refuse_second_derivatives()
        with without_autocast(d_out.device):
            layers = _layers(weights, inputs[0].dtype, wanted[ctx.count :])
            gradients = list(ctx.kernel.backward(d_out, inputs, layers))
        for layer in layers:
            gradients += [layer.d_weight, layer.d_bias]
        return None, None, *(g if w else None for g, w in zip(gradients, wanted, strict=True))


class _Forward(torch.autograd.Function):
    """Does the work, and hands its gradient to the placeholder."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, kernel: Kernel, count: int, *tensors: Any) -> Tensor:
        ctx.unused = 2 + len(tensors)
        return unaliased(_forward(kernel, tensors[:count], tensors[count:]))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        return d_out, *[None] * ctx.unused


def run_kernel(kernel: Kernel, inputs: Sequence[Any], affines: Sequence[Affine]) -> Tensor:
    weights = [tensor for affine in affines for tensor in affine]
    if not torch.is_grad_enabled():
        return _forward(kernel, inputs, weights)
    tensors = [*inputs, *weights]
    placeholder = _Backward.apply(kernel, len(inputs), *tensors)
    detached = [None if tensor is None else tensor.detach() for tensor in tensors]
    return _Forward.apply(placeholder, kernel, len(inputs), *detached)
