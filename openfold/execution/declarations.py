"""What a layer may say about its methods. Neither declaration changes what a method computes."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from openfold.execution.fusions.blocks import FUSIONS
from openfold.execution.independent import Independent
from openfold.execution.layer import LAYER_OF_KIND, Declaration, Layer, Route, following, recomputed
from openfold.execution.routes import route_of, say_why_not_fused
from openfold.execution.sharding.tensor import group_of
from openfold.execution.tiles import run_in_shards, run_in_tiles
from openfold.ops.checking import Place
from openfold.ops.fingerprint import see_through, unwrapped
from openfold.ops.registry import REFERENCE
from openfold.tracing import constant_when_compiled, find

Method = TypeVar("Method", bound=Callable[..., Any])


def fusable(name: str) -> Callable[[Method], Method]:
    """The fusion of this name may stand in for a `forward`, until the layer changes in any way."""
    fusion = FUSIONS[name]

    def declare(method: Any) -> Any:
        own_name = method.__qualname__

        def run(layer: Any, route: Route, *arguments: Any, **named: Any) -> Any:
            if route.fusion == name and own_name in route.stock:
                return fusion.run(layer, *arguments, **named)
            if not torch.compiler.is_compiling():
                say_why_not_fused(layer, route)
            if route.recompute:
                return recomputed(layer, functools.partial(method, layer, **named), *arguments)
            return method(layer, *arguments, **named)

        return _routed(method, run, fusion=name)

    return declare


def independent(axis: str, *, attends: bool = False) -> Callable[[Method], Method]:
    """The method treats each index of `axis` alone, so it runs in tiles that are recomputed.

    The annotations say where the axis is; an argument without it goes whole to every tile. The
    first argument that has it is [*batch, rows, length, channel], in any order of the middle two.
    With `attends`, tiles leave room for the logits of `self.no_heads` heads.
    """

    def declare(method: Any) -> Any:
        declared = Independent.of(method, axis, attends)

        def run(layer: Any, route: Route, *arguments: Any, **named: Any) -> Any:
            if len(arguments) > len(declared.parameters):
                return method(layer, *arguments, **named)  # which refuses them
            by_name = dict(zip(declared.parameters, arguments, strict=False)) | named
            if (group := group_of(by_name.values())) is not None:
                return run_in_shards(layer, route, declared, by_name, group)
            return run_in_tiles(layer, route, declared, by_name)

        return _routed(method, run, independent_axis=axis)

    return declare


def _routed(method: Any, run: Callable[..., Any], **declared: Any) -> Any:
    @functools.wraps(method)
    def routed(layer: Any, *arguments: Any, **named: Any) -> Any:
        if not isinstance(layer, Layer):
            raise TypeError(f"{type(layer).__name__} must be a Layer to declare how it may be run.")
        if layer.policy.backend == REFERENCE:
            return method(layer, *arguments, **named)
        if layer._route is not None:
            return run(layer, layer._route, *arguments, **named)
        tensors = [x for x in (*arguments, *named.values()) if isinstance(x, Tensor)]
        if not tensors:
            return method(layer, *arguments, **named)
        if torch.compiler.is_compiling():
            route = Route(*_route_when_traced(id(layer), *Place.of(tensors[0])))
        else:
            route = route_of(layer, Place.of(tensors[0]))
        return following(layer, route, run)(layer, route, *arguments, **named)

    earlier = getattr(method, "_declaration", Declaration(unwrapped(method)))
    routed._declaration = earlier._replace(**declared)  # type: ignore[attr-defined]
    return see_through(routed, method)


@constant_when_compiled
def _route_when_traced(identity: int, *place: Any) -> tuple[Any, ...]:
    """Under a caller's own `torch.compile`: the fields of the route that are plain values."""
    layer = find(identity)
    route = route_of(layer, Place(*place))
    say_why_not_fused(layer, route)
    LAYER_OF_KIND[route.kind] = layer
    return route.fusion, route.stock, route.kind, route.recompute
