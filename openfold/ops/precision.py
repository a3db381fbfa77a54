"""The precision rules: what runs in the compute dtype, and how sums stay inside fp16's range."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from openfold.ops.policy import ExecutionPolicy

LAYER_NORM_EPS = 1e-5


def compute_precision(policy: ExecutionPolicy, device: torch.device) -> AbstractContextManager[Any]:
    """Open autocast for a 16-bit policy. An fp32 policy leaves a caller's own autocast alone."""
    if policy.compute_dtype == torch.float32:
        return nullcontext()
    # A cast cached in a pass without gradients would cut them off in the last pass.
    return torch.autocast(device.type, policy.compute_dtype, cache_enabled=False)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False)


def is_mixed_fp16(device: torch.device) -> bool:
    kind = device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16


def beyond_fp16(device: torch.device) -> AbstractContextManager[Any]:
    """For values that may leave fp16's range: fp16 autocast leaves them in fp32."""
    return without_autocast(device) if is_mixed_fp16(device) else nullcontext()


def long_sum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """An einsum over thousands of terms. Under fp16 autocast, it works and answers in fp32."""
    if is_mixed_fp16(a.device):
        a, b = a.float(), b.float()
    with beyond_fp16(a.device):
        return torch.einsum(equation, a, b)


def compute_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def to_compute(x: Tensor, copy: bool = False) -> Tensor:
    return x.to(compute_dtype(x), copy=copy)


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def mask_to_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """0 for the keys to keep, and for the rest a finite value that softmax turns into 0."""
    return (mask == 0).to(dtype) * (-3e4 if dtype == torch.float16 else -1e9)


def edge_scale(length: int, dtype: torch.dtype) -> float:
    """The factor on both edges of a triangle that turns their sum into about their mean.

    It is a power of two, so it rounds nothing, and the LayerNorm that follows undoes it.
    """
    scale = 1.0
    while dtype == torch.float16 and length * scale * scale > 1:
        scale /= 2
    return scale


def product_norm_eps(scale: float) -> float:
    """The eps that makes LayerNorm of a product of two scaled edges equal that of the plain one."""
    return LAYER_NORM_EPS * scale**4
