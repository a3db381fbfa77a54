"""Host memory: full-size buffers that are cheap to touch, and giving freed pages back."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from openfold.ops.matmul import is_concrete

# malloc maps fresh memory from about this size on, and each 4 KiB of it then costs a page fault.
_FRESH_BYTES = 8 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def _with_huge_pages(buffer: Tensor) -> Tensor:
    """Advise Linux to back a large buffer with huge pages, as NumPy does. It is free to decline."""
    if is_concrete(buffer) and buffer.is_cpu and buffer.nbytes >= _FRESH_BYTES and _libc:
        skip = -buffer.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(buffer.data_ptr() + skip), buffer.nbytes - skip
        _libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return buffer


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    return _with_huge_pages(like.new_empty(shape))


def empty_like(x: Tensor) -> Tensor:
    return _with_huge_pages(torch.empty_like(x))


def give_back_freed_pages(x: Tensor) -> None:
    """What each tile keeps splits the hole that its temporaries leave, so glibc cannot reuse it."""
    if is_concrete(x) and x.is_cpu and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)  # type: ignore[union-attr]
