"""softmax(q k^T + bias) v on one tile, in plain torch. `q` is already scaled.

The logits are the widest tensor in the network, so they are made for `most` rows at a time.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from openfold.ops.matmul import is_concrete, is_emulated, matmul
from openfold.ops.precision import mask_to_bias
from openfold.ops.tiling import even_slices

Heads = Float[Tensor, "batch rows heads length dim"]
Bias = Float[Tensor, "batch 1 heads length length"]
Mask = Bool[Tensor, "batch rows length"]


def _key_offsets(mask: Mask | None, dtype: torch.dtype) -> Tensor | None:
    return None if mask is None else mask_to_bias(mask, dtype)[:, :, None, None, :]


def _fused(q: Heads, k: Heads, v: Heads, offsets: Tensor | None) -> Heads:
    if offsets is not None:
        offsets = offsets.expand(*q.shape[:2], -1, -1, -1).flatten(0, 1)
    result = F.scaled_dot_product_attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets, scale=1.0
    )
    return result.unflatten(0, q.shape[:2])


def attend(q: Heads, k: Heads, v: Heads, bias: Bias | None, mask: Mask | None, most: int) -> Heads:
    """The result alone, through torch's fused attention."""
    if is_emulated(q):
        wide_bias = None if bias is None else bias.float()
        return attend(q.float(), k.float(), v.float(), wide_bias, mask, most).to(q.dtype)
    keys = _key_offsets(mask, q.dtype)
    if keys is None and len(q) == 1 and q.is_cpu:  # nothing of the logits' size is made
        return _fused(q, k, v, bias)
    parts = []
    for run in even_slices(q.shape[1], most):
        offsets = bias if keys is None else keys[:, run] if bias is None else bias + keys[:, run]
        parts.append(_fused(q[:, run], k[:, run], v[:, run], offsets))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _softmax_(logits: Tensor) -> Tensor:
    return torch.softmax(logits, -1, out=logits) if _in_place(logits) else logits.softmax(-1)


def _softmax_backward_(d_weights: Tensor, weights: Tensor) -> Tensor:
    backward = torch.ops.aten._softmax_backward_data
    if _in_place(weights):
        return backward.out(d_weights, weights, -1, weights.dtype, grad_input=d_weights)
    return backward(d_weights, weights, -1, weights.dtype)


def _in_place(x: Tensor) -> bool:
    """A CPU's softmax reads each row before it writes it, and gains from the warm cache."""
    return x.is_cpu and is_concrete(x)


def attend_with_gradients(
    inputs: tuple[Heads, Heads, Heads, Heads],
    bias: Bias | None,
    mask: Mask | None,
    most: int,
    results: tuple[Heads, Heads, Heads, Heads],
    d_bias: Bias | None,
) -> None:
    """From (q, k, v, d_out), fill (out, d_q, d_k, d_v) and add to `d_bias`."""
    keys = _key_offsets(mask, inputs[0].dtype)
    for run in even_slices(inputs[0].shape[1], most):
        q, k, v, d_out = (x[:, run] for x in inputs)
        if q.shape[0] * q.shape[1] > 1:  # or each matmul would copy them for itself
            q, k, v, d_out = (x.contiguous() for x in (q, k, v, d_out))
        logits = matmul(q, k.mT)
        if bias is not None:
            logits += bias
        if keys is not None:
            logits += keys[:, run]
        weights = _softmax_(logits)
        d_logits = _softmax_backward_(matmul(d_out, v.mT), weights)
        if d_bias is not None:
            d_bias += d_logits if q.shape[1] == 1 else d_logits.sum(1, True, dtype=d_bias.dtype)
        factors = (weights, v), (d_logits, k), (d_logits.mT, q), (weights.mT, d_out)
        for result, (left, right) in zip(results, factors, strict=True):
            result[:, run] = matmul(left, right)
