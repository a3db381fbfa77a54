"""`openfold.ops.reference`: the sublayers as functions of their weights."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from openfold.execution.kernels.arguments import (
    Affine,
    AttentionWeights,
    TransitionWeights,
    TriangleWeights,
)
from openfold.ops.portable.layer_norm import layer_norm
from openfold.ops.precision import edge_scale, mask_to_bias, product_norm_eps

Rows = Float[Tensor, "batch rows length channel"]
Pair = Float[Tensor, "batch res res c_z"]


def project(x: Tensor, norm: Affine, linear: Affine) -> Tensor:
    return F.linear(layer_norm(x, norm), *linear)


def attention(
    x: Rows,
    mask: Float[Tensor, "batch rows length"] | None,
    bias: Float[Tensor, "batch 1 heads length length"] | None,
    weights: AttentionWeights,
    heads: int,
) -> Rows:
    """Gated self-attention within each row (Algorithms 7, 8, 13 and 14)."""
    x = layer_norm(x, weights.norm)
    q, k, v = F.linear(x, *weights.qkv).unflatten(-1, (3, heads, -1)).unbind(-3)
    logits = torch.einsum("brqhc,brkhc->brhqk", q, k)
    if bias is not None:
        logits = logits + bias
    if mask is not None:
        logits = logits + mask_to_bias(mask, logits.dtype)[:, :, None, None, :]
    attended = torch.einsum("brhqk,brkhc->brqhc", logits.softmax(-1), v).flatten(-2)
    return F.linear(F.linear(x, *weights.gate).sigmoid() * attended, *weights.out)


def transition(x: Rows, weights: TransitionWeights) -> Rows:
    """Algorithms 9 and 15."""
    return F.linear(project(x, weights.norm, weights.expand).relu(), *weights.contract)


def outer_product(
    a: Float[Tensor, "batch seq res c"],
    b: Float[Tensor, "batch seq res c"],
    outer_scale: Float[Tensor, "batch res res 1"],
    bias_scale: Float[Tensor, "batch res res 1"],
    out: Affine,
) -> Pair:
    """Lines 3 and 4 of Algorithm 10. The two scales divide by the number of sequences."""
    outer = torch.einsum("bsic,bsje->bijce", a, b).flatten(-2)
    update = F.linear(outer, out.weight) * outer_scale
    return update if out.bias is None else update + out.bias.to(update.dtype) * bias_scale


def triangle_product(
    z: Pair, mask: Float[Tensor, "batch res res"] | None, weights: TriangleWeights, outgoing: bool
) -> Pair:
    """Algorithms 11 (outgoing edges) and 12 (incoming)."""
    scale = edge_scale(z.shape[-2], z.dtype)
    z = layer_norm(z, weights.norm_in)
    values, gates = F.linear(z, *weights.edges).chunk(2, -1)
    edges = values * gates.sigmoid() * scale
    a, b = (edges if mask is None else edges * mask[..., None].to(edges.dtype)).chunk(2, -1)
    product = torch.einsum("bikc,bjkc->bijc" if outgoing else "bkic,bkjc->bijc", a, b)
    product = layer_norm(product, weights.norm_out, product_norm_eps(scale))
    return F.linear(z, *weights.gate).sigmoid() * F.linear(product, *weights.out)
