"""The triangle layers through NVIDIA's cuEquivariance, for those who install it and ask for it.

Written to its documented contract, and tested against a stand-in: it has not met the real one.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from openfold.execution.fusions.fusion import Fusion
from openfold.execution.fusions.whole import mask_of
from openfold.execution.kernels.arguments import Residual
from openfold.ops.checking import Samples, describe_error
from openfold.ops.precision import to_compute
from openfold.ops.tiling import one_batch_axis

PACKAGE = "cuequivariance_torch"
# Below about 100 residues it runs torch's own code, so a shorter check would not reach a kernel.
CHECKED_LENGTH = 104
_CHANNEL_MULTIPLE = 32

library: Any = None


@functools.cache
def import_fault() -> str | None:
    global library
    try:
        library = importlib.import_module(PACKAGE)
        # Its kernels are a package of their own, and torch.compile needs their tunings loaded.
        importlib.import_module("cuequivariance_ops_torch").init_triton_cache()
    except Exception as error:  # a missing driver raises other kinds than a missing package
        return f"on import, {describe_error(error)}"
    return None


def _connected(x: Tensor, update: Tensor, residual: Residual | None) -> Tensor:
    if residual is None:
        return update
    factors = residual.factors(update)
    return x + (update if factors is None else update * factors)


def triangle_attention(
    layer: Any, x: Tensor, mask: Tensor | None = None, residual: Residual | None = None
) -> Tensor:
    mha, pairs, keys = layer.mha, one_batch_axis(x, 3), mask_of(x, mask)
    if not layer.starting:
        pairs, keys = pairs.transpose(1, 2), None if keys is None else keys.mT
    normed = layer.layer_norm(pairs)
    linears = mha.linear_q, mha.linear_k, mha.linear_v
    q, k, v = (mha.split_heads(linear(normed)).contiguous() for linear in linears)
    bias = layer.linear(normed).movedim(-1, 1)[:, None].float().contiguous()
    keep = None if keys is None else (keys != 0)[:, :, None, None].contiguous()
    attended = library.triangle_attention(q, k, v, bias, mask=keep, scale=mha.scale)
    update = mha.linear_o(mha.linear_g(normed).sigmoid() * attended.transpose(2, 3).flatten(-2))
    update = update if layer.starting else update.transpose(1, 2)
    return _connected(x, update.reshape(x.shape), residual)


def _joined(name: str, *layers: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}_{part}": torch.cat([getattr(layer, part) for layer in layers])
        for part in ("weight", "bias")
    }


def triangle_multiplication(
    layer: Any, z: Tensor, mask: Tensor | None = None, residual: Residual | None = None
) -> Tensor:
    if layer.fuse_projection_weights:
        values, gates = [layer.linear_ab_p], [layer.linear_ab_g]
    else:
        values, gates = [layer.linear_a_p, layer.linear_b_p], [layer.linear_a_g, layer.linear_b_g]
    pairs, keep = one_batch_axis(to_compute(z), 3).contiguous(), mask_of(z, mask)
    update = library.triangle_multiplicative_update(
        pairs,
        direction="outgoing" if layer.outgoing else "incoming",
        mask=None if keep is None else keep.to(pairs.dtype).contiguous(),
        **_joined("norm_in", layer.layer_norm_in),
        **_joined("p_in", *values),
        **_joined("g_in", *gates),
        **_joined("norm_out", layer.layer_norm_out),
        **_joined("p_out", layer.linear_z),
        **_joined("g_out", layer.linear_g),
        eps=layer.layer_norm_in.eps,
    )
    return _connected(z, update.to(pairs.dtype).reshape(z.shape), residual)


def _multiplication_limit(layer: Any, dtype: torch.dtype) -> str | None:
    hidden, width = len(layer.layer_norm_out.weight), len(layer.layer_norm_in.weight)
    if hidden != width or width % _CHANNEL_MULTIPLE:
        return f"it needs equal widths that are multiples of 32, not {width} and {hidden}"
    if dtype == torch.float16:
        return "its sum over the residues is not scaled to stay in fp16's range"
    return None


def _example(norm_name: str) -> Callable[[Any, Samples], tuple[Tensor, ...]]:
    def example(layer: Any, new: Samples) -> tuple[Tensor, ...]:
        shape = 1, CHECKED_LENGTH, CHECKED_LENGTH
        return new.leaf(*shape, len(getattr(layer, norm_name).weight)), new.mask(*shape)

    return example


class Adapter(NamedTuple):
    setting: str  # under `globals`, and in the policy
    fusion: Fusion
    limit: Callable[[Any, torch.dtype], str | None] = lambda layer, dtype: None


# By the name of our own fusion, whose place each takes.
ADAPTERS = {
    adapter.fusion.name: adapter
    for adapter in (
        Adapter(
            "use_cuequivariance_attention",
            Fusion("triangle attention", triangle_attention, _example("layer_norm")),
        ),
        Adapter(
            "use_cuequivariance_multiplicative_update",
            Fusion("triangle multiplication", triangle_multiplication, _example("layer_norm_in")),
            _multiplication_limit,
        ),
    )
}


def is_in_use(layer: Any) -> bool:
    return layer._route is not None and layer._route.cuequivariance
