"""A layer that says how it may be run, and the route that it then takes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import nn

from openfold.execution.packing import current_store, using_store
from openfold.execution.sharding.tensor import checkpointed
from openfold.ops.policy import PolicyModule
from openfold.tracing import Findable


class Declaration(NamedTuple):
    """What the decorators of `declarations.py` say about one method."""

    function: Callable[..., Any]
    fusion: str | None = None
    independent_axis: str | None = None


class Route(NamedTuple):
    """How a module runs, as `routes.py` found from its code, its parts and its hooks."""

    fusion: str | None = None  # the stand-in for its `forward`, if one may run
    stock: tuple[str, ...] = ()  # its declared methods that nothing has changed
    kind: str = ""  # the same for edited layers that are edited alike
    recompute: bool = False  # it runs as written and has no tiles, so it is recomputed whole
    direct: bool = False  # calling it does nothing but run the fusion
    wholly_fused: bool = False  # and the same holds for every layer in it
    observed: bool = False
    takes_recompute: bool = False  # a block that checkpoints itself
    reason: str | None = None  # why it is not fused
    inner: tuple[tuple[nn.Module, "Route"], ...] = ()
    hooks: tuple[tuple[dict[int, Any], dict[int, Any]], ...] = ()  # each table and its content
    cuequivariance: bool = False  # its kernels take the place of the fusion's own


class Layer(PolicyModule, Findable):
    """The base of modules that use `@fusable` or `@independent`."""

    declared: ClassVar[dict[str, Declaration]] = {}
    _route: Route | None = None  # set only while it runs

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = (getattr(member, "_declaration", None) for member in vars(cls).values())
        cls.declared = cls.declared | {d.function.__qualname__: d for d in own if d is not None}


# A compiled block finds an edited layer here. Passing the layer would tie the graph to that block.
LAYER_OF_KIND: WeakValueDictionary[str, nn.Module] = WeakValueDictionary()


@contextmanager
def _on_route(module: nn.Module, route: Route) -> Iterator[None]:
    if vars(module).get("_route") is route:
        yield
        return
    with ExitStack() as undo:
        for table, hooks in route.hooks:
            for key in hooks.keys() - table.keys():
                table[key] = hooks[key]
                undo.callback(table.pop, key, None)
        pending = [(module, route)]
        while pending:
            part, its_route = pending.pop()
            vars(part)["_route"] = its_route
            undo.callback(vars(part).pop, "_route", None)
            pending += its_route.inner
            if its_route.kind:
                LAYER_OF_KIND[its_route.kind] = part
        yield


def following(module: nn.Module, route: Route, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, run with `module` on this route and with the hooks and weights that it had then.

    Recomputation must repeat the forward pass, even if a hook has been removed since.
    """
    if torch.compiler.is_compiling():
        return function
    store = current_store()

    def run(*arguments: Any, **named: Any) -> Any:
        with _on_route(module, route), using_store(store):
            return function(*arguments, **named)

    return run


def recomputed(module: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
    """Call a part of a running module, keeping only its inputs for backward."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    if not torch.compiler.is_compiling():
        function = following(module, vars(module)["_route"], function)
    return checkpointed(function, *inputs)


class Observer(partial):
    """A forward hook that only watches, and so leaves fusions on: `Observer(hook, *arguments)`.

    It does not fire on the parts of a fused layer. On the layer itself it may see the residual
    sum in place of the update, or None where recomputation stops early.
    """


def observed(module: nn.Module, route: Route, function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function` in place of a module whose only hooks are observers."""
    if not route.observed:
        return function(*inputs)
    for hook in tuple(module._forward_pre_hooks.values()):
        hook(module, inputs)
    output = None
    try:
        output = function(*inputs)
    finally:
        for hook in tuple(module._forward_hooks.values()):
            hook(module, inputs, output)
    return output
