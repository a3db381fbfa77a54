"""Choosing a kernel's tile size by timing it, under --benchmark."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from openfold.execution.kernels.arguments import Affine
from openfold.execution.kernels.kernel import Kernel, run_kernel
from openfold.ops.tiling import Tiling

# A GPU's memory was planned for the usual size, so only smaller tiles are tried there.
_FACTORS = {"cpu": (0.25, 0.5, 1, 2, 4)}
_SMALLER_FACTORS = (0.125, 0.25, 0.5, 1)
_fastest: dict[tuple[Any, ...], Tiling] = {}


def _seconds(kernel: Kernel, inputs: Sequence[Any], affines: Sequence[Affine]) -> float:
    device = inputs[0].device
    times = []
    for _ in range(2):  # the first run warms the caches
        start = time.perf_counter()
        run_kernel(kernel, inputs, affines)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return times[-1]


def tuned(kernel: Kernel, inputs: Sequence[Any], affines: Sequence[Affine]) -> Kernel:
    """The kernel with its fastest tiling. Shapes within a factor of two share one measurement."""
    x = inputs[0]
    if kernel.tiling.fixed_rows:
        return kernel
    trial = replace(kernel, overwrite=False)
    key = (trial, x.device, x.dtype, *(size.bit_length() for size in x.shape))
    if key not in _fastest:
        factors = _FACTORS.get(x.device.type, _SMALLER_FACTORS)
        with torch.no_grad():
            _fastest[key] = min(
                (Tiling(None, int(kernel.tiling.size * factor)) for factor in factors),
                key=lambda tiling: _seconds(replace(trial, tiling=tiling), inputs, affines),
            )
    return replace(kernel, tiling=_fastest[key])
