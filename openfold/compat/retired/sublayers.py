"""`openfold.ops.sublayers`: whole sublayers from their weights, on the back end of a policy."""

from torch import Tensor

from openfold.compat.retired import reference
from openfold.compat.retired.backends import active_backend
from openfold.execution.kernels import sublayers as kernels
from openfold.execution.kernels.arguments import (
    Affine,
    AttentionWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
)
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.precision import compute_dtype, to_compute

OUTER_PRODUCT_EPS = kernels.OUTER_PRODUCT_EPS


def _backend(policy: ExecutionPolicy, x: Tensor) -> str:
    return active_backend(policy.backend, x.device, compute_dtype(x))


def _add(x: Tensor, update: Tensor, residual: Residual | None) -> Tensor:
    if residual is None:
        return update
    return x + (update if residual.keep is None else update * residual.keep)


def project(x: Tensor, norm: Affine, linear: Affine, policy: ExecutionPolicy) -> Tensor:
    if _backend(policy, x) == "reference":
        return reference.project(to_compute(x), norm, linear)
    return kernels.project(x, norm, linear, policy)


def attention(
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    weights: AttentionWeights,
    heads: int,
    policy: ExecutionPolicy,
    residual: Residual | None = None,
) -> Tensor:
    """`bias` is [batch, query, key, head]."""
    backend, x = _backend(policy, x), to_compute(x)
    if backend == "reference":
        bias = None if bias is None else bias.permute(0, 3, 1, 2)[:, None]
        return _add(x, reference.attention(x, mask, bias, weights, heads), residual)
    return kernels.attention(x, mask, bias, weights, heads, policy, residual, backend == "triton")


def transition(
    x: Tensor, weights: TransitionWeights, policy: ExecutionPolicy, residual: Residual | None = None
) -> Tensor:
    if _backend(policy, x := to_compute(x)) == "reference":
        return _add(x, reference.transition(x, weights), residual)
    return kernels.transition(x, weights, policy, residual)


def triangle_product(
    z: Tensor,
    mask: Tensor | None,
    weights: TriangleWeights,
    outgoing: bool,
    policy: ExecutionPolicy,
    residual: Residual | None = None,
) -> Tensor:
    if _backend(policy, z := to_compute(z)) == "reference":
        return _add(z, reference.triangle_product(z, mask, weights, outgoing), residual)
    return kernels.triangle_product(z, mask, weights, outgoing, policy, residual)


def outer_product_mean(
    left_right: Tensor,
    msa_mask: Tensor,
    pair_mask: Tensor | None,
    out: Affine,
    policy: ExecutionPolicy,
    add_to: Tensor | None = None,
    overwrite: bool = False,
) -> Tensor:
    inputs = left_right, msa_mask, pair_mask
    if _backend(policy, left_right) != "reference":
        return kernels.outer_product_mean(*inputs, out, policy, add_to, overwrite)
    update = reference.outer_product(*kernels.outer_product_inputs(*inputs), out)
    return update if add_to is None else update + add_to
