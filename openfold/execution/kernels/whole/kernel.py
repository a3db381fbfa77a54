"""What the whole sublayers share: when they run, their residual connection, and autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openfold.execution.kernels.arguments import Affine, Residual
from openfold.execution.kernels.whole.parameters import (
    Group,
    Linear,
    Norm,
    Sizes,
    pack,
    unpack_gradients,
)
from openfold.execution.packing import shared
from openfold.execution.sharding.group import ALONE, ShardGroup
from openfold.ops.attention import refuse_second_derivatives
from openfold.ops.checking import Place
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.portable.steps import Factors, new_rows
from openfold.ops.precision import compute_dtype, without_autocast
from openfold.ops.steps import TRITON, Steps, triton_steps
from openfold.ops.tiling import tiling_for
from openfold.ops.triton.attention import MAX_HEAD_SIZE
from openfold.ops.triton.pointwise import MAX_NORMED_CHANNELS
from openfold.tracing import unaliased

Kept = tuple[Tensor | None, ...]


def runs_whole(
    policy: ExecutionPolicy,
    x: Tensor,
    widest: int,
    residual: Residual | None,
    shards: ShardGroup = ALONE,
) -> bool:
    """Whether a sublayer whose widest intermediate has so many values goes without tiles.

    Without gradients nothing is kept, so only Triton's fewer launches are a reason to.
    """
    if residual is not None and residual.keep is not None:
        return False
    if torch.is_grad_enabled():
        return policy.keep_intermediates
    tiling = tiling_for(policy, x.device)
    fits = tiling.fixed_rows is None and widest * compute_dtype(x).itemsize <= tiling.size
    fits = fits and shards.size == 1  # whose parts differ in size, and who must choose alike
    return (fits or policy.keep_intermediates) and bool(triton_steps(policy.backend, *Place.of(x)))


def steps_for(
    policy: ExecutionPolicy, x: Tensor, norms: Sequence[Affine], head_size: int = 0
) -> tuple[str, ...]:
    """The steps that Triton takes for a sublayer. A compiler fuses the pointwise ones itself."""
    compiled = torch.compiler.is_compiling()
    takes = {
        "normalize": not compiled and all(len(n.weight) <= MAX_NORMED_CHANNELS for n in norms),
        "combine": not compiled,
        "gated_attention": head_size <= MAX_HEAD_SIZE,
    }
    return tuple(step for step in triton_steps(policy.backend, *Place.of(x)) if takes[step])


@dataclass(frozen=True)
class WholeKernel:
    """`inputs` are tensors or None. The first, [batch, rows, length, c], sets the dtype."""

    triton_steps: tuple[str, ...]
    residual: bool
    overwrite: bool
    rate: float  # of dropout

    @property
    def steps(self) -> Steps:
        return Steps(**{step: getattr(TRITON, step) for step in self.triton_steps})

    def forward(
        self, inputs: Sequence[Any], norms: Sequence[Norm], linears: Sequence[Linear]
    ) -> tuple[Tensor, Kept]:
        raise NotImplementedError

    def backward(
        self, d_out: Tensor, kept: Sequence[Any], norms: Sequence[Norm], linears: Sequence[Linear]
    ) -> Sequence[Tensor | None]:
        """Return a gradient for each input, and leave the parameters' in the layers."""
        raise NotImplementedError

    def output(self, x: Tensor, update: Tensor, factors: Factors) -> Tensor:
        out = x if self.overwrite else torch.empty_like(x)
        self.steps.combine.combine(out, x if self.residual else None, update, factors)
        return out

    def update_gradient(self, d_out: Tensor, factors: Factors, last: Linear) -> Tensor:
        """The gradient of an ungated update, as rows. It gives the last layer's bias its own."""
        d_update = new_rows(d_out)
        last.d_bias = self.steps.combine.combine_backward(d_out, d_update, None, None, factors)
        return d_update

    def carried(self, d_out: Tensor) -> Tensor | None:
        return d_out if self.residual else None


@dataclass(frozen=True)
class _Layout:
    """Of a flat list of tensors: the inputs, then a weight and a bias for each layer."""

    inputs: int
    norms: int
    groups: tuple[Sizes, ...]

    def grouped(self, flat: Sequence[Any]) -> list[list[Affine]]:
        start, groups = self.inputs + 2 * self.norms, []
        for group in self.groups:
            stop = start + 2 * len(group)
            groups.append([Affine(flat[at], flat[at + 1]) for at in range(start, stop, 2)])
            start = stop
        return groups


def _layers(
    kernel: WholeKernel, parameters: Sequence[Any], trained: Sequence[bool]
) -> tuple[list[Norm], list[Linear]]:
    """From the norms' parameters, followed by the packed ones."""
    pairs = [(parameters[at], parameters[at + 1]) for at in range(0, len(parameters), 2)]
    count = len(pairs) - len(trained)
    norms = [Norm(*pair, kernel.steps.normalize) for pair in pairs[:count]]
    return norms, [Linear(*p, flag) for p, flag in zip(pairs[count:], trained, strict=True)]


def _forward(kernel: WholeKernel, layout: _Layout, flat: Sequence[Any]) -> tuple[Tensor, Any, Kept]:
    first_linear = layout.inputs + 2 * layout.norms
    inputs, dtype = flat[: layout.inputs], flat[0].dtype
    with without_autocast(inputs[0].device):
        packed = shared(lambda: pack(layout.grouped(flat), dtype), flat[first_linear:], dtype)
        parameters = [*flat[layout.inputs : first_linear], *packed]
        layers = _layers(kernel, parameters, [False] * len(layout.groups))
        out, kept = kernel.forward(inputs, *layers)
    return out, parameters, kept


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: WholeKernel, layout: _Layout, *flat: Any) -> Tensor:
        out, parameters, kept = _forward(kernel, layout, flat)
        ctx.kernel, ctx.layout, ctx.count = kernel, layout, len(parameters)
        ctx.save_for_backward(*parameters, *kept)
        return unaliased(out)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted, layout = ctx.saved_tensors, ctx.needs_input_grad[2:], ctx.layout
        refuse_second_derivatives()
        trained = [any(layer.weight for layer in group) for group in layout.grouped(wanted)]
        norms, linears = _layers(ctx.kernel, saved[: ctx.count], trained)
        with without_autocast(d_out.device):
            gradients = [*ctx.kernel.backward(d_out, saved[ctx.count :], norms, linears)]
            gradients += [part for norm in norms for part in norm.gradients.unbind()]
            gradients += unpack_gradients(linears, layout.groups)
        return None, None, *(g if w else None for g, w in zip(gradients, wanted, strict=True))


def run_whole(
    kernel: WholeKernel, inputs: Sequence[Any], norms: Sequence[Affine], groups: Sequence[Group]
) -> Tensor:
    sizes = tuple(tuple((len(x.weight), x.bias is not None) for x in group) for group in groups)
    layout = _Layout(len(inputs), len(norms), sizes)
    layers = [*norms, *(layer for group in groups for layer in group)]
    flat = [*inputs, *(tensor for layer in layers for tensor in layer)]
    if not torch.is_grad_enabled():
        return _forward(kernel, layout, flat)[0]
    return _Function.apply(kernel, layout, *flat)
