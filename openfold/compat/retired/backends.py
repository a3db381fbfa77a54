"""Which back end "auto" stands for on each device."""

import torch

_resolved: dict[tuple[torch.device, torch.dtype], str] = {}


def remember_backend(device: torch.device, dtype: torch.dtype, backend: str) -> None:
    _resolved[device, dtype] = backend


def active_backend(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Until a stack has checked the back ends on a device, "auto" is the portable one there."""
    return _resolved.get((device, dtype), "portable") if name == "auto" else name
