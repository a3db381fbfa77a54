"""What a fusion is, and the check of its numbers against the layer that it stands in for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from openfold.execution.layer import Route, following
from openfold.execution.trials import on_trial
from openfold.ops.checking import EXACT, Place, Samples, disagreement, isolated
from openfold.ops.policy import ExecutionPolicy, PolicyModule
from openfold.ops.registry import REFERENCE

_CHECKED_TILE_ROWS = 4


@dataclass(frozen=True)
class Fusion:
    name: str
    run: Callable[..., Any]  # takes the layer, then what its `forward` takes
    example: Callable[[Any, Samples], tuple[Tensor, ...]]  # small inputs for a layer
    # The axis along which the dropout that it can apply is shared, for a layer.
    dropout_axis: Callable[[Any], int | None] = lambda layer: None
    # Changes the random parameters for a check in less than double precision.
    allow_for_rounding: Callable[[Any], None] = lambda layer: None
    # A block's fusion only orders these layers, each of which takes its own route.
    leaves: tuple[str, ...] = ()


def find_fault(
    fusion: Fusion,
    layer: Any,
    written: Callable[..., Any],
    route: Route,
    backend: str,
    place: Place,
    whole: bool = False,
) -> str | None:
    """How the outputs or gradients of its tiled or its whole kernel depart from `written`'s."""

    def trial(function: Callable[..., Any], backend: str, where: Place) -> list[Tensor]:
        new = Samples(where)
        policy = ExecutionPolicy(backend, chunk_size=_CHECKED_TILE_ROWS, keep_intermediates=whole)
        with on_trial(layer, new, policy):
            for part in layer.modules():
                if isinstance(part, PolicyModule):
                    part.training = True  # so that dropout is compared too
            if place != EXACT:
                fusion.allow_for_rounding(layer)
            return new.results(partial(function, layer, *fusion.example(layer, new)))

    fast = partial(
        trial, following(layer, route, fusion.run), "portable" if place == EXACT else backend
    )
    return isolated(disagreement, fast, partial(trial, written, REFERENCE), place, "the fusion")
