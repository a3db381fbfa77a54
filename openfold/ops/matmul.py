"""Matrix products inside tiles, by the route that suits the hardware."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor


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


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if is_emulated(a):
        return matmul(a.float(), b.float()).to(a.dtype)
    return a @ b


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_emulated(x):
        return linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
    return F.linear(x, weight, bias)


def add_matmul_(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Add `a @ b` to `total`, which may have a wider dtype."""
    if total.dtype != a.dtype or is_emulated(a):
        return total.add_(matmul(a, b))
    return total.addmm_(a, b) if total.ndim == 2 else total.baddbmm_(a, b)
