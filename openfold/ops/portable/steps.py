"""What lies between a sublayer's matmuls, in plain torch: three steps, each with its backward.

Activations are [batch, rows, length, channel] with any strides. These functions define the Triton
kernels of the same names, and run in their place where those cannot.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from openfold.ops.portable import attention_core
from openfold.ops.portable.layer_norm import Affine, layer_norm_backward, layer_norm_forward
from openfold.ops.precision import at_least_fp32

Activations = Float[Tensor, "batch rows length c"]
Sums = Float[Tensor, "parts c"]  # over all positions, in at least fp32


class Factors(NamedTuple):
    """What `combine` multiplies an update by."""

    gate: Activations | None = None  # before its sigmoid
    by_position: Shaped[Tensor, "batch rows length"] | None = None
    draws: Float[Tensor, "batch 1 length c"] | None = None  # uniform; dropped where below `rate`
    active: Activations | None = None  # 0 where this is not positive
    rate: float = 0.0
    scale: float = 1.0


def normalize(x: Activations, norm: Affine, eps: float) -> Activations:
    """LayerNorm. The result is contiguous."""
    return layer_norm_forward(x.contiguous(), norm, eps)[0]


def normalize_backward(
    d_out: Activations, x: Activations, norm: Affine, eps: float, carried: Activations | None
) -> tuple[Activations, Sums]:
    """The gradient of `x` plus `carried`, laid out like `x`, and those of the weight and bias."""
    dense = x.contiguous()
    moments = layer_norm_forward(dense, norm, eps)[1]
    d_x, *sums = layer_norm_backward(d_out, dense, moments, norm, True)
    if carried is not None:
        d_x += carried
    if not x.is_contiguous():
        d_x = torch.empty_like(x).copy_(d_x)
    return d_x, torch.stack(sums).to(at_least_fp32(x.dtype))  # type: ignore[arg-type]


def _weighted(values: Activations, factors: Factors) -> Activations:
    if factors.scale != 1:
        values = values * factors.scale
    if factors.by_position is not None:
        values = values * factors.by_position[..., None].to(values.dtype)
    if factors.draws is not None:
        values = values * ((factors.draws >= factors.rate).to(values.dtype) / (1 - factors.rate))
    if factors.active is not None:
        values = torch.ops.aten.threshold_backward(values, factors.active, 0)
    return values


def combine(out: Activations, x: Activations | None, update: Activations, factors: Factors) -> None:
    """Fill `out`, which may be `x`, with `x` plus the update times its factors."""
    values = _weighted(update, factors)
    if factors.gate is not None:
        values = factors.gate.sigmoid().mul_(values)
    out.copy_(values if x is None else x + values)


def combine_backward(
    d_out: Activations,
    d_update: Activations,
    d_gate: Activations | None,
    update: Activations | None,
    factors: Factors,
) -> Sums:
    """Fill `d_update`, which may be `d_out`, and with a gate `d_gate`. Return their sums."""
    gradients = [_weighted(d_out, factors)]
    if factors.gate is not None:
        assert d_gate is not None and update is not None
        opening = factors.gate.sigmoid()
        of_gate = torch.ops.aten.sigmoid_backward(gradients[0] * update, opening)
        gradients = [opening.mul_(gradients[0]), of_gate]
        d_gate.copy_(of_gate)
    d_update.copy_(gradients[0])
    return torch.stack([x.sum((0, 1, 2), dtype=at_least_fp32(x.dtype)) for x in gradients])


def by_head(x: Activations, heads: int, parts: int = 1) -> list[Tensor]:
    """Views of the parts that lie side by side, each [batch, rows, heads, length, dim]."""
    split = x.unflatten(-1, (parts, heads, -1))
    return [split[:, :, :, part].transpose(2, 3) for part in range(parts)]


class Heads(NamedTuple):
    count: int
    scale: float  # on the queries
    logit_rows: int  # for how many rows the logits may exist at once


def gated_attention(
    projected: Float[Tensor, "batch rows length 4*width"],
    bias: Float[Tensor, "batch 1 heads length length"] | None,
    mask: Shaped[Tensor, "batch rows length"] | None,
    heads: Heads,
) -> tuple[Float[Tensor, "batch rows length width"], Tensor | None]:
    """From [query | key | value | gate]: the gated result, and what else backward needs."""
    q, k, v, _ = by_head(projected, heads.count, 4)
    gated = projected.chunk(4, -1)[3].sigmoid()
    attended = attention_core.attend(q * heads.scale, k, v, bias, mask, heads.logit_rows)
    by_head(gated, heads.count)[0].mul_(attended)
    return gated, None


def gated_attention_backward(
    d_gated: Tensor,
    projected: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    gated: Tensor,
    saved: Tensor | None,
    heads: Heads,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `projected` and, in at least fp32, of the bias."""
    d_projected, exact = projected.new_empty(projected.shape), at_least_fp32(projected.dtype)
    d_bias = None if bias is None else bias.new_zeros(bias.shape, dtype=exact)
    q, k, v, gate = by_head(projected, heads.count, 4)
    d_q, d_k, d_v, d_gate = by_head(d_projected, heads.count, 4)
    opening, (d_out,) = gate.sigmoid(), by_head(d_gated, heads.count)
    inputs = q * heads.scale, k, v, d_out * opening
    results = d_gate, d_q, d_k, d_v  # the first takes the ungated result for now
    attention_core.attend_with_gradients(inputs, bias, mask, heads.logit_rows, results, d_bias)
    d_q.mul_(heads.scale)
    d_gate.copy_(torch.ops.aten.sigmoid_backward(d_gate * d_out, opening))
    return d_projected, d_bias
