"""Matrix products inside tiles, by the route that suits the hardware."""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

_ONEDNN_MIN_PRODUCTS = 1 << 23  # below this, its cost for each call outweighs its speed


def is_concrete(x: Tensor) -> bool:
    """Whether `x` holds values now: it is not fake, and no compiler is tracing it."""
    return not torch.compiler.is_compiling() and type(x) is Tensor


@cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has matmul instructions for a dtype."""
    x86 = torch.backends.cpu.get_cpu_capability()
    if dtype == torch.bfloat16:
        if x86.startswith("AVX"):
            return x86 == "AVX512" and torch.cpu._is_avx512_bf16_supported()
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return x86 == "AVX512" and torch.cpu._is_amx_fp16_supported()
    return True


def is_emulated(x: Tensor) -> bool:
    """Where a CPU lacks 16-bit matmuls, torch's are 10 times slower than a detour through fp32.

    The detour rounds where real hardware does: it sums in fp32 and stores in 16 bits.
    """
    return x.element_size() == 2 and x.is_cpu and is_concrete(x) and not cpu_multiplies(x.dtype)


@cache
def cpu_prefers_onednn() -> bool:
    """MKL, torch's fp32 BLAS, leaves AVX-512 unused on AMD's processors. oneDNN does not."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not has_both or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    with suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="ignore") as stream:
        return "AuthenticAMD" in stream.read(1024)
    return False


def _goes_through_onednn(a: Tensor, b: Tensor) -> bool:
    """oneDNN would copy a transposed left factor, which costs more than it gains."""
    return (
        is_concrete(a)
        and cpu_prefers_onednn()
        and a.is_cpu
        and a.dtype == torch.float32
        and a.ndim == b.ndim == 2
        and a.is_contiguous()
        and a.numel() * b.shape[1] >= _ONEDNN_MIN_PRODUCTS
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if is_emulated(a):
        return matmul(a.float(), b.float()).to(a.dtype)
    if _goes_through_onednn(a, b):
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return torch.bmm(a, b) if a.ndim == b.ndim == 3 and len(a) == len(b) else a @ b


def add_matmul_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Add `a @ b` to `total`, which may have a wider dtype."""
    if total.dtype != a.dtype or is_emulated(a) or _goes_through_onednn(a, b):
        return total.add_(matmul(a, b))
    return total.addmm_(a, b) if total.ndim == 2 else total.baddbmm_(a, b)
