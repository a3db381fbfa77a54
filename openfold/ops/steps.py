"""Choosing, for each step between the matmuls, its Triton kernels or its torch definition.

As with an op's back ends, a step's kernels run once they have matched the definition on the device.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from openfold.ops.attention import triton_lacks
from openfold.ops.checking import Place, Samples, disagreement, isolated
from openfold.ops.portable import steps as portable
from openfold.ops.portable.layer_norm import Affine
from openfold.ops.portable.steps import Factors, Heads, new_rows
from openfold.ops.precision import at_least_fp32
from openfold.ops.registry import refuse_or_warn
from openfold.ops.triton import gated_attention, pointwise
from openfold.tracing import constant_when_compiled


class Steps(NamedTuple):
    """The module that provides each step and its backward."""

    normalize: Any = portable
    combine: Any = portable
    gated_attention: Any = portable


TRITON = Steps(pointwise, pointwise, gated_attention)


def _normalize(own: ModuleType, new: Samples, channels: int, order: tuple[int, ...]) -> list[Any]:
    x, d_out, carried = (new.constant(2, 2, 35, channels, shift=0.5) for _ in range(3))
    x = _stored_in(order, x)
    norm = Affine(*(new.constant(channels).to(at_least_fp32(x.dtype)) for _ in range(2)))
    d_x, sums = own.normalize_backward(d_out.flatten(0, -2), x, norm, 1e-5, carried)
    return [own.normalize(x, norm, 1e-5), d_x, *sums]


def _combine(own: ModuleType, new: Samples, gated: bool, order: tuple[int, ...]) -> list[Any]:
    x, d_out = (new.constant(2, 2, 67, 72) for _ in range(2))
    update, other = new.constant(2 * 2 * 67, 2 * 72).chunk(2, -1)
    draws = new.constant(2, 1, 67, 72).to(at_least_fp32(x.dtype)).sigmoid()
    factors = Factors(other, new.mask(2, 2, 67), draws, rate=0.5, scale=0.5)
    factors = factors if gated else Factors(active=other)
    out, d_update, d_gate = _stored_in(order, x), new_rows(x), new_rows(x) if gated else None
    own.combine(out, x, update, factors)
    sums = own.combine_backward(_stored_in(order, d_out), d_update, d_gate, update, factors)
    return [out, d_update, d_gate, *sums.chunk(1 + gated)]


def _attend(own: ModuleType, new: Samples, dim: int, length: int, biased: bool) -> list[Any]:
    heads, mask = Heads(2, dim**-0.5, 1), new.mask(1, 2, length)
    projected, d_gated = new.constant(1, 2, length, 8 * dim), new.constant(2 * length, 2 * dim)
    inputs = projected, new.constant(1, 1, 2, length, length) if biased else None, mask
    gated, saved = own.gated_attention(*inputs, heads)
    d_projected, d_bias = own.gated_attention_backward(d_gated, *inputs, gated, saved, heads)
    return [gated, *d_projected.chunk(4, -1), d_bias]


def _stored_in(order: tuple[int, ...], x: Tensor) -> Tensor:
    """A copy whose axes lie in memory in this order."""
    return x.new_empty([x.shape[axis] for axis in order]).movedim((0, 1, 2, 3), order).copy_(x)


_PLAIN, _TRANSPOSED, _BY_CHANNEL = (0, 1, 2, 3), (0, 2, 1, 3), (3, 0, 1, 2)
_CASES: dict[str, tuple[Callable[..., list[Any]], list[tuple[Any, ...]]]] = {
    "normalize": (_normalize, [(256, _TRANSPOSED), (128, _BY_CHANNEL), (20, _PLAIN)]),
    "combine": (_combine, [(True, _BY_CHANNEL), (False, _TRANSPOSED)]),
    # Triton compiles other code for each head size, and for lengths that are multiples of 16.
    "gated_attention": (_attend, [(8, 67, True), (16, 21, True), (32, 48, True), (32, 19, False)]),
}


@functools.cache
def find_fault(step: str, place: Place) -> str | None:
    """Why a step's kernels cannot be trusted in a place, or None if they can."""
    run, cases = _CASES[step]

    def trial(own: ModuleType, case: tuple[Any, ...], where: Place) -> list[Tensor]:
        return [x.cpu().double() for x in run(own, Samples(where), *case) if x is not None]

    for case in cases:
        fast, plain = (functools.partial(trial, m, case) for m in (getattr(TRITON, step), portable))
        if fault := isolated(disagreement, fast, plain, place, "the step"):
            return fault
    return None


@constant_when_compiled
def triton_steps(wanted: str, *place: Any) -> tuple[str, ...]:
    """The steps that run as Triton kernels in a `Place`, under the back end that was asked for."""
    return _checked_steps(wanted, Place(*place))


@functools.cache
def _checked_steps(wanted: str, place: Place) -> tuple[str, ...]:
    suits_auto = wanted == "auto" and place.real and place.device.type == "cuda"
    if not (wanted == "triton" or suits_auto) or place.dtype.itemsize > 4:
        return ()
    if not place.real:
        return Steps._fields
    if triton_lacks(place.device):  # the attention op says so
        return ()
    faults = {step: find_fault(step, place) for step in Steps._fields}
    for step, fault in faults.items():
        if fault:
            refuse_or_warn(f"The triton kernels of {step} cannot be used {place}: {fault}.", wanted)
    return tuple(step for step, fault in faults.items() if fault is None)
