"""LayerNorm that keeps its input's dtype, and sums in fp32 in both directions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from openfold.ops.precision import LAYER_NORM_EPS, without_autocast

Moments = tuple[Tensor, Tensor]


class Affine(NamedTuple):
    """The parameters of a linear layer or a LayerNorm."""

    weight: Tensor
    bias: Tensor | None


def _sums_in_16_bits(x: Tensor) -> bool:
    """torch's CPU kernel sums the parameters' gradients in the input's dtype: 59% off in bf16."""
    return x.is_cpu and x.element_size() == 2


def layer_norm_forward(x: Tensor, norm: Affine, eps: float) -> tuple[Tensor, Moments]:
    # With fp32 parameters, the CPU kernel also returns the moments in fp32.
    dtype = torch.float32 if _sums_in_16_bits(x) else x.dtype
    weight, bias = (None if part is None else part.to(dtype) for part in norm)
    normed, mean, inverse_std = torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)
    return normed, (mean, inverse_std)


def layer_norm_backward(
    d_out: Tensor, x: Tensor, moments: Sequence[Tensor], norm: Affine, trained: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if _sums_in_16_bits(x):
        moments = [part.float() for part in moments]
        d_x, d_weight, d_bias = layer_norm_backward(
            d_out.float(), x.float(), moments, norm, trained
        )
        return d_x.to(x.dtype), d_weight, d_bias
    weight, bias = (None if part is None else part.to(x.dtype) for part in norm)
    d_x, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward(
        d_out,
        x,
        x.shape[-1:],
        *moments,
        weight,
        bias,
        [True, trained, trained and bias is not None],
    )
    return (d_x, d_weight, d_bias) if trained else (d_x, None, None)


class _Cpu16BitLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        normed, moments = layer_norm_forward(x, Affine(weight, bias), eps)
        ctx.save_for_backward(x, weight, bias, *moments)
        return normed

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, *moments = ctx.saved_tensors
        return *layer_norm_backward(d_out, x, moments, Affine(weight, bias), True), None


def layer_norm(x: Tensor, norm: Affine, eps: float = LAYER_NORM_EPS) -> Tensor:
    """CUDA's autocast would return fp32 here, and double the activations from then on."""
    with without_autocast(x.device):
        if _sums_in_16_bits(x):
            return _Cpu16BitLayerNorm.apply(x, *norm, eps)
        bias = None if norm.bias is None else norm.bias.to(x.dtype)
        return F.layer_norm(x, x.shape[-1:], norm.weight.to(x.dtype), bias, eps)
