"""The Evoformer's sublayers, each sent to the back end that the policy names.

All take [batch, rows, length, channel] activations. With a `Residual` they return the updated
activations, and without one the bare update.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from openfold.ops import reference
from openfold.ops.arguments import (
    Affine,
    AttentionWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
)
from openfold.ops.autotune import tuned
from openfold.ops.backends import active_backend
from openfold.ops.matmul import is_concrete
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.precision import at_least_fp32, edge_scale, to_compute, without_autocast
from openfold.ops.tiled.attention import AttentionKernel
from openfold.ops.tiled.kernel import Kernel, run_kernel
from openfold.ops.tiled.outer_product import OuterProductKernel
from openfold.ops.tiled.pointwise import ProjectionKernel, TransitionKernel
from openfold.ops.tiled.triangle import TriangleKernel
from openfold.ops.tiling import tiling_for

OUTER_PRODUCT_EPS = 1e-3


def _is_plain(policy: ExecutionPolicy, x: Tensor) -> bool:
    return active_backend(policy.backend, x.device, x.dtype) == "reference"


def _add(x: Tensor, update: Tensor, residual: Residual | None) -> Tensor:
    if residual is None:
        return update
    return x + (update if residual.keep is None else update * residual.keep)


def _unless_full(mask: Tensor | None) -> Tensor | None:
    """Drop a mask that masks nothing, where looking at it does not wait for a device."""
    if mask is not None and mask.device.type == "cpu" and is_concrete(mask) and mask.all():
        return None
    return mask


def _run(
    kind: type[Kernel],
    policy: ExecutionPolicy,
    residual: Residual | None,
    inputs: Sequence[Any],
    weights: Sequence[Affine],
    *options: Any,
) -> Tensor:
    overwrite = residual is not None and residual.overwrite
    tiling = tiling_for(policy, inputs[0].device)
    kernel = kind(tiling, residual is not None, overwrite, *options)
    if policy.autotune and is_concrete(inputs[0]):
        kernel = tuned(kernel, inputs, weights)
    return run_kernel(kernel, inputs, weights)


def project(x: Tensor, norm: Affine, linear: Affine, policy: ExecutionPolicy) -> Tensor:
    """LayerNorm, then a linear layer to a few channels."""
    x = to_compute(x)
    if _is_plain(policy, x):
        return reference.project(x, norm, linear)
    return _run(ProjectionKernel, policy, None, [x], [norm, linear])


def attention(
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    weights: AttentionWeights,
    heads: int,
    policy: ExecutionPolicy,
    residual: Residual | None = None,
) -> Tensor:
    """Attention within each row. `bias` is [batch, query, key, head]."""
    x = to_compute(x)
    if bias is not None:
        bias = bias.permute(0, 3, 1, 2).contiguous()[:, None]
    if _is_plain(policy, x):
        return _add(x, reference.attention(x, mask, bias, weights, heads), residual)
    mask = _unless_full(mask)
    inputs = [x, None if mask is None else mask != 0, bias, residual and residual.keep]
    triton = active_backend(policy.backend, x.device, x.dtype) == "triton"
    return _run(AttentionKernel, policy, residual, inputs, weights, heads, triton)


def transition(
    x: Tensor, weights: TransitionWeights, policy: ExecutionPolicy, residual: Residual | None = None
) -> Tensor:
    x = to_compute(x)
    if _is_plain(policy, x):
        return _add(x, reference.transition(x, weights), residual)
    return _run(TransitionKernel, policy, residual, [x], weights)


def triangle_product(
    z: Tensor,
    mask: Tensor | None,
    weights: TriangleWeights,
    outgoing: bool,
    policy: ExecutionPolicy,
    residual: Residual | None = None,
) -> Tensor:
    z = to_compute(z)
    if _is_plain(policy, z):
        return _add(z, reference.triangle_product(z, mask, weights, outgoing), residual)
    mask = _unless_full(mask)
    factor = None if mask is None else mask.to(z.dtype)
    scale = edge_scale(z.shape[2], z.dtype)
    if scale != 1:
        factor = z.new_full(z.shape[:3], scale) if factor is None else factor * scale
    inputs = [z, factor, residual and residual.keep]
    return _run(TriangleKernel, policy, residual, inputs, weights, outgoing)


def outer_product_mean(
    left_right: Tensor,
    msa_mask: Tensor,
    pair_mask: Tensor | None,
    out: Affine,
    policy: ExecutionPolicy,
    add_to: Tensor | None = None,
    overwrite: bool = False,
) -> Tensor:
    """Algorithm 10 from its two projections, [a | b]. It is 0 where `pair_mask` is.

    Each side is divided by the root of its column's depth first, so that the sum over thousands
    of rows stays near the mean and inside fp16's range.
    """
    dtype = left_right.dtype
    with without_autocast(left_right.device):
        msa_mask = msa_mask.to(at_least_fp32(dtype))
        root_depth = msa_mask.sum(1, keepdim=True).clamp(min=1).sqrt()
        shared_rows = msa_mask.mT @ msa_mask
        bias_scale = 1 / (shared_rows + OUTER_PRODUCT_EPS)
        if pair_mask is not None:
            bias_scale = bias_scale * pair_mask
        outer_scale = bias_scale * (root_depth.mT * root_depth) * (shared_rows > 0)
    a, b = (left_right * (msa_mask / root_depth)[..., None].to(dtype)).chunk(2, -1)
    inputs = a, b, outer_scale[..., None].to(dtype), bias_scale[..., None].to(dtype)
    if _is_plain(policy, a):
        update = reference.outer_product(*inputs, out)
    elif add_to is not None and overwrite:
        return _run(OuterProductKernel, policy, Residual(None, True), [*inputs, add_to], [out])
    else:
        update = _run(OuterProductKernel, policy, None, inputs, [out])
    return update if add_to is None else update + add_to
