"""How much memory a device has. The total, never what is free, so that a run repeats exactly."""

import os
from pathlib import Path, PurePosixPath

import torch

# For what the plan does not see: library workspaces and the allocator's fragmentation.
USABLE_SHARE = 0.9
CUDA_CONTEXT_BYTES = 600_000_000
# The host also holds the interpreter, the data workers and other programs.
USABLE_HOST_SHARE = 0.7


def device_budget(device: torch.device, local_ranks: int = 1) -> int:
    """The bytes that one rank's tensors may take. Ranks on CPUs share their node's memory."""
    if device.type == "cuda":
        return usable_gpu_memory(torch.cuda.get_device_properties(device).total_memory)
    return int(USABLE_HOST_SHARE * host_memory()) // local_ranks


def usable_gpu_memory(total: int) -> int:
    return int(USABLE_SHARE * total) - CUDA_CONTEXT_BYTES


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the limit of the container or batch job if that is lower."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> list[int]:
    """Limits of this process's control group and of those above it, in both versions' layouts."""
    limits = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            text = _read(root / "sys/fs/cgroup" / controllers / folder / name).strip()
            if text.isdecimal():
                limits.append(int(text))
    return limits


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's caching allocator has an exception of its own.
    signs = ("can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in str(error) for sign in (*signs, "bad_alloc")
    )


def format_bytes(size: float) -> str:
    """In powers of 1,000, as --memory_budget reads them."""
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
