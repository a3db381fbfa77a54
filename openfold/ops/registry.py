"""The back ends of each primitive op, and the choice among them.

A back end is used while the op's definition is unedited, once it has matched that definition on
the device, and for the arguments that it takes. Otherwise the definition runs: "reference".
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openfold.errors import InputError
from openfold.ops import attention, fingerprint
from openfold.ops.checking import Place, Samples, disagreement, isolated
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.portable import products
from openfold.ops.portable.layer_norm import Affine, layer_norm
from openfold.ops.wrapped import Wrapped
from openfold.settings.legacy import say_once
from openfold.tracing import constant_when_compiled

REFERENCE = "reference"


@dataclass(frozen=True)
class Backend:
    run: Callable[..., Tensor]
    takes: Callable[..., bool]
    device_type: str | None = None  # the only one on which "auto" tries it
    lacks: Callable[[torch.device], str | None] = lambda device: None


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return layer_norm(x, Affine(weight, bias), eps)


# The fastest first.
BACKENDS: dict[str, dict[str, Backend]] = {
    "attention": {
        "triton": Backend(attention.triton, attention.triton_takes, "cuda", attention.triton_lacks),
        "portable": Backend(attention.portable, attention.portable_takes),
    },
    "triangle_product": {"portable": Backend(products.triangle_product, products.takes_edges)},
    "outer_product": {"portable": Backend(products.outer_product, products.takes_sides)},
    "layer_norm": {
        "portable": Backend(_layer_norm, lambda x, weight, bias, eps: weight is not None)
    },
}


def _attention_case(dim: int, length: int, biased: bool) -> Callable[[Samples], tuple[Any, ...]]:
    def arguments(new: Samples) -> tuple[Any, ...]:
        q, k, v = (new.leaf(1, 2, 2, length, dim, scale=dim**-0.25) for _ in range(3))
        return q, k, v, new.leaf(1, 2, length, length) if biased else None, new.mask(1, 2, length)

    return arguments


def _edges(new: Samples) -> tuple[Tensor, Tensor]:
    return new.leaf(2, 11, 11, 8), new.leaf(2, 11, 11, 8)


_CASES: dict[str, Mapping[str, Callable[[Samples], tuple[Any, ...]]]] = {
    # Triton compiles other code for each head size, and for lengths that are multiples of 16.
    "attention": {
        "attention with heads of 8": _attention_case(8, 67, True),
        "attention with heads of 16": _attention_case(16, 21, True),
        "attention with heads of 32": _attention_case(32, 80, True),
        "attention without a bias": _attention_case(32, 19, False),
    },
    "triangle_product": {
        "the outgoing product": lambda new: (*_edges(new), True),
        "the incoming product": lambda new: (*_edges(new), False),
    },
    "outer_product": {"the product": lambda new: (new.leaf(2, 6, 5, 4), new.leaf(2, 6, 11, 3))},
    "layer_norm": {"the norm": lambda new: (new.leaf(9, 9, 16), new.leaf(16), new.leaf(16), 1e-5)},
}

PRIMITIVES: dict[str, "Primitive"] = {}


class Primitive(fingerprint.StandsFor):
    """An op: a torch definition, and any back ends that `BACKENDS` lists under its name."""

    def __init__(self, definition: Callable[..., Tensor]) -> None:
        self.definition, self.name = definition, definition.__name__
        functools.update_wrapper(self, definition)
        PRIMITIVES[self.name] = self

    def __call__(
        self, x: Tensor, *rest: Any, policy: ExecutionPolicy | None = None, **named: Any
    ) -> Tensor:
        for argument in (x, *rest, *named.values()):
            if isinstance(argument, Wrapped):
                return argument.run_op(self, (x, *rest), named, policy)
        wanted = "auto" if policy is None else policy.backend
        for name in usable_backends(self.name, wanted, *Place.of(x)):
            backend = BACKENDS[self.name][name]
            if backend.takes(x, *rest, **named):
                return backend.run(x, *rest, **named)
        return self.definition(x, *rest, **named)


@constant_when_compiled
def usable_backends(op: str, wanted: str, *place: Any) -> tuple[str, ...]:
    """An op's back ends that may run in a `Place`, the fastest first."""
    if wanted == REFERENCE or op not in BACKENDS:
        return ()
    if edit := fingerprint.first_edit(PRIMITIVES[op].definition):
        say_once(f"The {op} op runs as written, without its back ends: {edit}.")
        return ()
    return _checked_backends(op, wanted, Place(*place))


def backend_in_use(op: str, wanted: str, place: Place) -> str:
    return next(iter(usable_backends(op, wanted, *place)), REFERENCE)


def backends_on(op: str, device: torch.device) -> list[str]:
    """Those that are meant for a device and have what they need there."""
    kinds = BACKENDS[op].items()
    return [n for n, b in kinds if b.device_type in (None, device.type) and not b.lacks(device)]


def preferred_backend(device_type: str) -> str:
    """The setting that names what "auto" uses on a kind of device where every check passes."""
    own = (
        name for op in BACKENDS.values() for name, b in op.items() if b.device_type == device_type
    )
    return next(own, "portable")


@functools.cache
def _checked_backends(op: str, wanted: str, place: Place) -> tuple[str, ...]:
    """With "auto", one that fails is passed over with a warning. A named one that fails raises."""
    usable = []
    for name, backend in BACKENDS[op].items():
        suits_auto = wanted == "auto" and place.real and backend.device_type == place.device.type
        if backend.device_type is None or name == wanted or suits_auto:
            fault = find_fault(op, name, place) if place.real else None
            if fault is None:
                usable.append(name)
            else:
                refuse_or_warn(
                    f"The {name} back end of {op} cannot be used {place}: {fault}.", wanted
                )
    return tuple(usable)


def refuse_or_warn(fault: str, wanted: str) -> None:
    if wanted != "auto":
        raise InputError(f"{fault} With globals.backend=auto, what fails is passed over.")
    say_once(f"{fault} Falling back to slower code.")


@functools.cache
def find_fault(op: str, name: str, place: Place) -> str | None:
    """Why one back end of an op cannot be trusted in a place, or None if it can."""
    backend = BACKENDS[op][name]
    if missing := backend.lacks(place.device):
        return missing

    def trial(function: Callable[..., Tensor], case: Any, where: Place) -> list[Tensor]:
        new = Samples(where)
        return new.results(functools.partial(function, *case(new)))

    for what, case in _CASES[op].items():
        fast, plain = (
            functools.partial(trial, function, case)
            for function in (backend.run, PRIMITIVES[op].definition)
        )
        if fault := isolated(disagreement, fast, plain, place, what):
            return fault
    return None
