"""softmax(q k^T + bias) v on one tile in plain torch, with the interface of the Triton kernel."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from openfold.ops.matmul import is_emulated, matmul
from openfold.ops.precision import at_least_fp32, mask_to_bias

Heads = Float[Tensor, "batch rows heads length dim"]
Bias = Float[Tensor, "batch 1 heads length length"]
Mask = Bool[Tensor, "batch rows length"]
Saved = tuple[Tensor, Tensor, Tensor, Tensor]


def attend(q: Heads, k: Heads, v: Heads, bias: Bias | None, mask: Mask | None) -> Heads:
    """The result alone, through torch's fused attention."""
    if is_emulated(q):
        wide_bias = None if bias is None else bias.float()
        return attend(q.float(), k.float(), v.float(), wide_bias, mask).to(q.dtype)
    offsets = None if mask is None else mask_to_bias(mask, q.dtype)[:, :, None, None, :]
    if bias is not None:
        offsets = bias if offsets is None else bias + offsets
    if offsets is not None:
        offsets = offsets.expand(*q.shape[:2], -1, -1, -1).flatten(0, 1)
    fused = F.scaled_dot_product_attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets, scale=1.0
    )
    return fused.unflatten(0, q.shape[:2])


def attention_forward(
    q: Heads, k: Heads, v: Heads, bias: Bias | None, mask: Mask | None
) -> tuple[Heads, Saved]:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    logits = matmul(q, k.mT)
    if bias is not None:
        logits += bias
    if mask is not None:
        logits += mask_to_bias(mask, q.dtype)[:, :, None, None, :]
    weights = logits.softmax(-1)
    return matmul(weights, v), (q, k, v, weights)


def attention_backward(
    d_out: Heads,
    q: Heads,
    k: Heads,
    v: Heads,
    bias: Bias | None,
    mask: Mask | None,
    out: Heads,
    saved: Saved,
) -> tuple[Heads, Heads, Heads, Bias | None]:
    q, k, v, weights = saved
    d_out = d_out.contiguous()
    d_v = matmul(weights.mT, d_out)
    d_logits = torch._softmax_backward_data(matmul(d_out, v.mT), weights, -1, weights.dtype)
    d_bias = None if bias is None else d_logits.sum(1, keepdim=True, dtype=at_least_fp32(q.dtype))
    return matmul(d_logits, k), matmul(d_logits.mT, q), d_v, d_bias
