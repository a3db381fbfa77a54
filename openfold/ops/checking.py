"""Comparing fast code with the code that it stands in for, on small random inputs.

Kernels have given wrong numbers on some cards without any error, so each runs once on the user's
own device before it is trusted there.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from openfold.ops.precision import compute_dtype
from openfold.ops.wrapped import local

T = TypeVar("T")

# The largest error allowed, as a share of the tensor's largest value: several times what rounding
# gives. TF32 rounds like fp16.
TOLERANCE = {torch.float64: 1e-8, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 0.12}
# Where the plain code itself rounds worse than that, the fast code may be this many times as bad.
_ROUNDING_FACTOR = 3
# Rounding has no direction, so a result that is too large or small throughout gets less room.
_SCALE_TOLERANCE = 0.008


class Place(NamedTuple):
    """Where and in what precision something runs. Fake and meta tensors are not `real`."""

    device: torch.device
    dtype: torch.dtype
    real: bool = True

    @classmethod
    def of(cls, x: Tensor) -> "Place":
        if x.is_meta:
            return cls(x.device, x.dtype, False)
        return cls(x.device, compute_dtype(x), not isinstance(local(x), FakeTensor))

    def __str__(self) -> str:
        return f"on {self.device} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def tolerance(self) -> float:
        library = torch.backends.cuda if self.device.type == "cuda" else torch.backends.mkldnn
        rounding = {"tf32": torch.float16, "bf16": torch.bfloat16}.get(
            library.matmul.fp32_precision
        )
        if self.dtype == torch.float32 and rounding:
            return TOLERANCE[rounding]
        return TOLERANCE[self.dtype]


EXACT = Place(torch.device("cpu"), torch.float64)


class Samples:
    """Random tensors that have the same values in every precision and on every device."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.leaves: list[Tensor] = []
        self._generator = torch.Generator().manual_seed(0)

    def constant(self, *shape: int, scale: float = 1.0, shift: Any = 0.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator) * scale + shift
        return values.bfloat16().to(self.place.device, self.place.dtype)

    def leaf(self, *shape: int, scale: float = 1.0, shift: Any = 0.0) -> Tensor:
        self.leaves.append(self.constant(*shape, scale=scale, shift=shift).requires_grad_())
        return self.leaves[-1]

    def mask(self, *shape: int) -> Tensor:
        """Mostly ones. No row or column is empty, since attention is not defined there."""
        keep = self.constant(*shape) > -0.8
        keep[..., 0], keep[..., 0, :] = True, True
        return keep.to(self.place.dtype)

    def results(self, function: Callable[[], Any]) -> list[Tensor]:
        """The outputs of `function`, then the gradients of the leaves, in double precision."""
        device, dtype, _ = self.place
        narrow = dtype.itemsize == 2
        with torch.autocast(device.type, dtype if narrow else None, narrow, cache_enabled=False):
            found = function()
        outputs = list(found) if isinstance(found, tuple) else [found]
        directions = [self.constant(*x.shape).to(x.dtype) for x in outputs]
        gradients = torch.autograd.grad(outputs, self.leaves, directions, materialize_grads=True)
        return [x.detach().cpu().double() for x in (*outputs, *gradients)]


def errors(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """Each tensor's largest error as a share of its size. Some gradients are 0 but for rounding."""
    sizes = [float(x.abs().max()) for x in expected]
    return [
        float((result - truth).abs().max()) / (size + 0.01 * max(sizes) + 1e-300)
        for result, truth, size in zip(found, expected, sizes, strict=True)
    ]


def _wrong_scale(found: Sequence[Tensor], expected: Sequence[Tensor]) -> tuple[int, float] | None:
    """The first tensor that is off by a common factor, beyond its noise, and that factor."""
    largest = max(float(x.abs().max()) for x in expected)
    for index, (result, truth) in enumerate(zip(found, expected, strict=True)):
        if float(truth.abs().max()) > 0.01 * largest and truth.numel() >= 32:
            factor = float((result * truth).sum() / truth.square().sum())
            noise = float((result - factor * truth).norm() / truth.norm())
            if abs(factor - 1) > _SCALE_TOLERANCE + noise:
                return index, factor
    return None


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call it outside the caller's no_grad, autocast, tensor hooks, fake mode and the like."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def describe_error(error: Exception) -> str:
    last_line = "".join(str(error).strip().splitlines()[-1:])
    return f"it raises {type(error).__name__}: {last_line or 'no reason given'}"


Trial = Callable[[Place], list[Tensor]]


def disagreement(fast: Trial, plain: Trial, place: Place, what: str) -> str | None:
    """How `fast` in `place` departs from `plain` in double precision, or None if it does not."""
    try:
        expected, results = plain(EXACT), fast(place)
        found, allowed = errors(results, expected), [place.tolerance] * len(expected)
        if place.dtype.itemsize == 2 and max(found) > place.tolerance:
            rounding = errors(plain(place), expected)
            allowed = [max(place.tolerance, _ROUNDING_FACTOR * error) for error in rounding]
    except torch.OutOfMemoryError:
        raise  # It says nothing about the code, and must not be remembered.
    except Exception as error:  # compilers and drivers raise all kinds
        return describe_error(error)
    for index, (error_size, limit) in enumerate(zip(found, allowed, strict=True)):
        if not error_size <= limit:  # NaN fails too
            part = "a gradient" if index else "the output"
            return f"{part} of {what} is off by {error_size:.2g} of its size ({limit:.2g} allowed)"
    if scaled := _wrong_scale(results, expected):
        part = "a gradient" if scaled[0] else "the output"
        return f"{part} of {what} is off by a factor of {scaled[1]:.3f}"
    return None
