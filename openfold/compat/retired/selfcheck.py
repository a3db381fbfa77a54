"""Checks a back end on a device before the network uses it there.

Kernels have given wrong numbers on some cards without any error. So each sublayer runs once on
small inputs, and its output and gradients are compared with the reference in double precision.
"""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor

from openfold.compat.retired import sublayers
from openfold.errors import InputError
from openfold.execution.kernels.arguments import (
    Affine,
    AttentionWeights,
    TransitionWeights,
    TriangleWeights,
)
from openfold.ops.policy import ExecutionPolicy

logger = logging.getLogger(__name__)

# The largest error allowed, as a share of the tensor's largest value: several times what rounding
# gives. TF32 rounds like fp16.
TOLERANCE = {torch.float64: 1e-8, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 0.12}
CHANNELS = 16
HEADS = 2


class _Inputs:
    """Random tensors that have the same values in every precision and on every device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []

    def constant(self, *shape: int, scale: float = 1.0, shift: Tensor | float = 0.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator) * scale + shift
        return values.bfloat16().to(self._device, self._dtype)

    def leaf(self, *shape: int, scale: float = 1.0, shift: Tensor | float = 0.0) -> Tensor:
        self.leaves.append(self.constant(*shape, scale=scale, shift=shift).requires_grad_())
        return self.leaves[-1]

    def mask(self, *shape: int) -> Tensor:
        return (self.constant(*shape) > -0.8).to(self._dtype)

    def norm(self) -> Affine:
        return Affine(self.leaf(CHANNELS, scale=0.1, shift=1.0), self.leaf(CHANNELS, scale=0.1))

    def linear(self, inputs: int, outputs: int, shift: Tensor | float = 0.0) -> Affine:
        weight = self.leaf(outputs, inputs, scale=0.5 / inputs**0.5)
        return Affine(weight, self.leaf(outputs, scale=0.1, shift=shift))


Case = Callable[[_Inputs, ExecutionPolicy], Tensor]


def _attention(
    dim: int, length: int, biased: bool, new: _Inputs, policy: ExecutionPolicy
) -> Tensor:
    hidden = HEADS * dim
    qkv = Affine(new.leaf(3 * hidden, CHANNELS, scale=0.5 / CHANNELS**0.5), None)
    gate, out = new.linear(CHANNELS, hidden), new.linear(hidden, CHANNELS)
    weights = AttentionWeights(new.norm(), qkv, gate, out)
    bias = new.leaf(1, length, length, HEADS) if biased else None
    x, mask = new.leaf(1, 2, length, CHANNELS), new.mask(1, 2, length)
    return sublayers.attention(x, mask, bias, weights, HEADS, policy)


def _transition(new: _Inputs, policy: ExecutionPolicy) -> Tensor:
    # Far from ReLU's kink, where rounding alone would flip a gradient.
    expand = new.linear(CHANNELS, CHANNELS, shift=torch.tensor([4.0, -4.0]).repeat(CHANNELS // 2))
    weights = TransitionWeights(new.norm(), expand, new.linear(CHANNELS, CHANNELS))
    return sublayers.transition(new.leaf(1, 9, 9, CHANNELS), weights, policy)


def _triangle_product(outgoing: bool, new: _Inputs, policy: ExecutionPolicy) -> Tensor:
    edges, gate, out = (new.linear(CHANNELS, n * CHANNELS) for n in (4, 1, 1))
    weights = TriangleWeights(new.norm(), edges, new.norm(), gate, out)
    z, mask = new.leaf(1, 11, 11, CHANNELS), new.mask(1, 11, 11)
    return sublayers.triangle_product(z, mask, weights, outgoing, policy)


def _outer_product(new: _Inputs, policy: ExecutionPolicy) -> Tensor:
    x, mask = new.leaf(1, 6, 11, CHANNELS), new.mask(1, 6, 11)
    sides = sublayers.project(x, new.norm(), new.linear(CHANNELS, 8), policy)
    return sublayers.outer_product_mean(sides, mask, None, new.linear(16, CHANNELS), policy)


# Triton compiles other code for each head size, and for lengths that are multiples of 16.
_CASES: dict[str, Case] = {
    "attention with heads of 8": partial(_attention, 8, 67, True),
    "attention with heads of 16": partial(_attention, 16, 21, True),
    "attention with heads of 32": partial(_attention, 32, 80, True),
    "attention without a bias": partial(_attention, 32, 19, False),
    "the transition": _transition,
    "the outgoing triangle product": partial(_triangle_product, True),
    "the incoming triangle product": partial(_triangle_product, False),
    "the outer product": _outer_product,
}


def _results(case: Case, backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    inputs, policy = _Inputs(device, dtype), ExecutionPolicy(backend=backend, chunk_size=4)
    output = case(inputs, policy)
    gradients = torch.autograd.grad(output, inputs.leaves, inputs.constant(*output.shape))
    return [result.detach().cpu().double() for result in (output, *gradients)]


def _errors(backend: str, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, float]]:
    for name, case in _CASES.items():
        expected = _results(case, "reference", torch.device("cpu"), torch.float64)
        found = _results(case, backend, device, dtype)
        for index, (result, truth) in enumerate(zip(found, expected, strict=True)):
            error = float((result - truth).abs().max() / truth.abs().max())
            yield f"{'a gradient' if index else 'the output'} of {name}", error


def _compare(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    rounding = {"tf32": torch.float16, "bf16": torch.bfloat16}.get(library.matmul.fp32_precision)
    tolerance = max(TOLERANCE[dtype], TOLERANCE[rounding or dtype])
    try:
        for what, error in _errors(backend, device, dtype):
            if not error <= tolerance:  # NaN fails too
                return f"{what} is off by {error:.2g} of its size, and {tolerance:g} is allowed"
    except torch.OutOfMemoryError:
        raise  # It says nothing about the back end, and must not be remembered.
    except Exception as error:  # compilers and drivers raise all kinds
        last_line = "".join(str(error).strip().splitlines()[-1:])
        return f"it raises {type(error).__name__}: {last_line or 'no reason given'}"
    return None


def missing_piece(backend: str, device: torch.device) -> str | None:
    """What a back end lacks to run on a device at all."""
    if backend != "triton":
        return None
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run pip install triton"
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        return "it needs a CUDA device"
    return None


@cache
def find_fault(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end cannot be trusted on a device in a precision, or None if it can."""
    if missing := missing_piece(backend, device):
        return missing
    # A new thread is outside the caller's no_grad, inference mode, autocast and tensor hooks.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_compare, backend, device, dtype).result()


def candidates(device_type: str) -> tuple[str, ...]:
    """The back ends that "auto" tries, fastest first."""
    return ("triton", "portable") if device_type == "cuda" else ("portable",)


@cache
def resolve_backend(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """The back end to use. "auto" falls back with a warning, and a named one that fails raises."""
    if name == "reference":
        return name
    if device.type == "meta":  # no numbers to check
        return "portable" if name == "auto" else name
    for backend in candidates(device.type) if name == "auto" else (name,):
        fault = find_fault(backend, device, dtype)
        if fault is None:
            return backend
        precision = str(dtype).removeprefix("torch.")
        message = f"The {backend} back end cannot be used on {device} in {precision}: {fault}."
        if name != "auto":
            raise InputError(f"{message} With globals.backend=auto, one that works is chosen.")
        logger.warning("%s Falling back to a slower one.", message)
    return "reference"
