"""From a sublayer's inputs and weights to a call of its kernel.

All take [batch, rows, length, channel] activations. With a `Residual` they return the updated
activations, and without one the bare update.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from openfold.execution.kernels.arguments import (
    Affine,
    AttentionWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
)
from openfold.execution.kernels.attention import AttentionKernel
from openfold.execution.kernels.autotune import tuned
from openfold.execution.kernels.kernel import Kernel, run_kernel
from openfold.execution.kernels.outer_product import OuterProductKernel
from openfold.execution.kernels.pointwise import ProjectionKernel, TransitionKernel
from openfold.execution.kernels.triangle import TriangleKernel
from openfold.execution.sharding.group import ALONE, ShardGroup
from openfold.ops.matmul import is_concrete
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.precision import at_least_fp32, edge_scale, to_compute, without_autocast
from openfold.ops.tiling import tiling_for

OUTER_PRODUCT_EPS = 1e-3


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
    # Ranks that timed a kernel unequally often would wait for each other in it.
    if policy.autotune and is_concrete(inputs[0]) and getattr(kernel, "shards", ALONE).size == 1:
        kernel = tuned(kernel, inputs, weights)
    return run_kernel(kernel, inputs, weights)


def project(x: Tensor, norm: Affine, linear: Affine, policy: ExecutionPolicy) -> Tensor:
    """LayerNorm, then a linear layer to a few channels."""
    return _run(ProjectionKernel, policy, None, [to_compute(x)], [norm, linear])


def attention(
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    weights: AttentionWeights,
    heads: int,
    policy: ExecutionPolicy,
    residual: Residual | None = None,
    triton: bool = False,
) -> Tensor:
    """Attention within each row. `bias` is [batch, query, key, head]."""
    x = to_compute(x)
    if bias is not None:
        bias = bias.permute(0, 3, 1, 2).contiguous()[:, None]
    mask = _unless_full(mask)
    inputs = [x, None if mask is None else mask != 0, bias, residual and residual.factors(x)]
    return _run(AttentionKernel, policy, residual, inputs, weights, heads, triton)


def transition(
    x: Tensor, weights: TransitionWeights, policy: ExecutionPolicy, residual: Residual | None = None
) -> Tensor:
    return _run(TransitionKernel, policy, residual, [to_compute(x)], weights)


def triangle_product(
    z: Tensor,
    mask: Tensor | None,
    weights: TriangleWeights,
    outgoing: bool,
    policy: ExecutionPolicy,
    residual: Residual | None = None,
    shards: ShardGroup = ALONE,
) -> Tensor:
    z = to_compute(z)
    mask = _unless_full(mask)
    factor = None if mask is None else mask.to(z.dtype)
    scale = edge_scale(z.shape[2], z.dtype)
    if scale != 1:
        factor = z.new_full(z.shape[:3], scale) if factor is None else factor * scale
    inputs = [z, factor, residual and residual.factors(z)]
    return _run(TriangleKernel, policy, residual, inputs, weights, outgoing, shards)


def outer_product_inputs(
    left_right: Tensor, msa_mask: Tensor, pair_mask: Tensor | None, shards: ShardGroup = ALONE
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The two sides, and the factors on their product and on the bias that make it a mean.

    Each side is divided by the root of its column's depth first, so that the sum over thousands
    of rows stays near the mean and inside fp16's range. A shard has some of the residues, and all
    of `msa_mask`.
    """
    dtype = left_right.dtype
    with without_autocast(left_right.device):
        msa_mask = msa_mask.to(at_least_fp32(dtype))
        root_depth = msa_mask.sum(1, keepdim=True).clamp(min=1).sqrt()
        shared_rows = shards.own(msa_mask, -1).mT @ msa_mask
        bias_scale = 1 / (shared_rows + OUTER_PRODUCT_EPS)
        if pair_mask is not None:
            bias_scale = bias_scale * pair_mask
        outer_scale = bias_scale * (shards.own(root_depth, -1).mT * root_depth) * (shared_rows > 0)
    a, b = (left_right * shards.own(msa_mask / root_depth, -1)[..., None].to(dtype)).chunk(2, -1)
    b = shards.gather(b, -2, msa_mask.shape[-1])
    return a, b, outer_scale[..., None].to(dtype), bias_scale[..., None].to(dtype)


def outer_product_mean(
    left_right: Tensor,
    msa_mask: Tensor,
    pair_mask: Tensor | None,
    out: Affine,
    policy: ExecutionPolicy,
    add_to: Tensor | None = None,
    overwrite: bool = False,
    shards: ShardGroup = ALONE,
) -> Tensor:
    """Algorithm 10 from its two projections, [a | b]. It is 0 where `pair_mask` is."""
    inputs = outer_product_inputs(left_right, msa_mask, pair_mask, shards)
    if add_to is not None and overwrite:
        return _run(OuterProductKernel, policy, Residual(None, True), [*inputs, add_to], [out])
    update = _run(OuterProductKernel, policy, None, inputs, [out])
    return update if add_to is None else update + add_to
