"""Deciding, for each layer, between its fusion and its code as written.

The decision is kept on the module, and made again whenever anything that it rests on has changed.
"""

import inspect
import itertools
import logging
import operator
from typing import Any

from torch import nn

from openfold.execution.facts import HOOK_TABLES, Facts, detour, global_hooks
from openfold.execution.fusions import cuequivariance
from openfold.execution.fusions.blocks import FUSIONS
from openfold.execution.fusions.fusion import Fusion, find_fault
from openfold.execution.layer import Declaration, Observer, Route
from openfold.ops import fingerprint
from openfold.ops.checking import EXACT, Place
from openfold.ops.registry import REFERENCE, backend_in_use, refuse_or_warn
from openfold.ops.steps import triton_steps
from openfold.syntax import digest

logger = logging.getLogger(__name__)

_TABLES = ("_parameters", "_modules", *HOOK_TABLES)
_FORWARD_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_unique = itertools.count()
_serials: dict[Any, int] = {}
_faults: dict[tuple[Any, ...], str | None] = {}
_said: set[tuple[str, str]] = set()


def route_of(module: nn.Module, place: Place) -> Route:
    """The route of a module that is not running. Its `inner` routes are those of its layers."""
    survey = vars(module).pop("_survey", None)
    state: list[Any] = [hook for _, hook in global_hooks()]
    _collect_state(module, state)
    if survey is None or not survey.holds_for(state, place):
        survey = _Survey(module, state, place)
    vars(module)["_survey"] = survey
    return survey.route


def _collect_state(module: nn.Module, state: list[Any]) -> None:
    own = vars(module)
    state.append(type(module))
    state += own.values()
    for table in _TABLES:
        state += own[table].values()
    for child in own["_modules"].values():
        if child is not None:
            _collect_state(child, state)


def say_why_not_fused(layer: nn.Module, route: Route) -> None:
    if is_news(layer, route):
        logger.warning("%s runs as written, not fused: %s.", type(layer).__name__, route.reason)


def is_news(layer: nn.Module, route: Route) -> bool:
    """Whether a layer has lost its fusion for a reason that has not been given yet."""
    key = type(layer).__name__, route.reason or ""
    news = route.reason is not None and key not in _said
    _said.add(key)
    return news


def forget_checks() -> None:
    """For tests that change a kernel. Models built afterwards are checked anew."""
    _faults.clear()
    _said.clear()


class _Survey:
    def __init__(self, root: nn.Module, state: list[Any], place: Place) -> None:
        self._state, self._place = state, place
        self._lookups: list[fingerprint.Lookup] = []
        self.route = self._route(root)
        self._lookups = list({(id(x[1]), x[2]): x for x in self._lookups}.values())

    def holds_for(self, state: list[Any], place: Place) -> bool:
        alike = place == self._place and len(state) == len(self._state)
        return (
            alike
            and all(map(operator.is_, state, self._state))
            and fingerprint.unchanged(self._lookups)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of a module makes its own survey.

    def _route(self, module: nn.Module) -> Route:
        policy = getattr(module, "policy", None)
        declared: dict[str, Declaration] = getattr(module, "declared", {})
        if policy is not None and policy.backend == REFERENCE:
            declared = {}
        facts = {name: self._facts(module, each) for name, each in declared.items()}
        edits = {name: each.first_difference() for name, each in facts.items()}
        forward = self._forward(module)
        route = Route(
            stock=tuple(name for name, edit in edits.items() if edit is None),
            observed=any(vars(module)[table] for table in _FORWARD_TABLES),
            takes_recompute=not declared and _takes_recompute(forward),
            inner=tuple(self._inner(module)),
            hooks=_hooks_below(module),
        )
        if any(declared[name].independent_axis for name, edit in edits.items() if edit):
            route = route._replace(kind=_kind(module, list(facts.values())))
        for name, declaration in declared.items():
            if declaration.fusion and not route.fusion:
                fusion = FUSIONS[declaration.fusion]
                reason = edits[name] or self._fault(fusion, module, declaration, facts[name], route)
                route = _with_verdict(route, module, declaration, forward, reason)
                if self._takes_cuequivariance(module, declaration, facts[name], route):
                    route = route._replace(cuequivariance=True)
        return route

    def _takes_cuequivariance(
        self, layer: Any, declaration: Declaration, facts: Facts, route: Route
    ) -> bool:
        adapter, place = cuequivariance.ADAPTERS.get(route.fusion or ""), self._place
        if adapter is None or not (place.real and getattr(layer.policy, adapter.setting)):
            return False
        if (case := (adapter.setting, place, *facts.sizes)) not in _faults:
            _faults[case] = (
                cuequivariance.import_fault()
                or adapter.limit(layer, place.dtype)
                or find_fault(adapter.fusion, layer, declaration.function, route, "portable", place)
            )
        if fault := _faults[case]:
            what = f"globals.{adapter.setting}: cuEquivariance cannot run {type(layer).__name__}"
            refuse_or_warn(f"{what} {place}: {fault}.", layer.policy.backend)
        return fault is None

    def _facts(self, module: nn.Module, declaration: Declaration) -> Facts:
        leaves = FUSIONS[declaration.fusion].leaves if declaration.fusion else ()
        facts = Facts(module, declaration.function, leaves)
        self._lookups += facts.lookups
        return facts

    def _forward(self, module: nn.Module) -> Any:
        self._lookups.append((getattr, type(module), "forward", type(module).forward))
        return fingerprint.unwrapped(vars(module).get("forward", type(module).forward))

    def _inner(self, module: nn.Module) -> list[tuple[nn.Module, Route]]:
        found = []
        for child in module.children():
            has_declared = getattr(child, "declared", None)
            found += [(child, self._route(child))] if has_declared else self._inner(child)
        return found

    def _fault(
        self, fusion: Fusion, layer: Any, declaration: Declaration, facts: Facts, route: Route
    ) -> str | None:
        """First the maths, in double precision. Then the kernels, where they will run."""
        backend, key = layer.policy.backend, (fusion.name, *facts.sizes)
        if fusion.leaves and not _all_fused(layer, route):
            return None  # A trial would run edited layers. The fusion has no kernel of its own.
        on_device = self._place.real and not fusion.leaves and self._place != EXACT
        steps = triton_steps(backend, *self._place)
        kernels = (False, True) if layer.policy.keep_intermediates or steps else (False,)
        for place, whole in itertools.product((EXACT, self._place)[: 1 + on_device], kernels):
            core = None if place == EXACT else (backend_in_use("attention", backend, place), steps)
            if (case := (key, place, core, whole)) not in _faults:
                written = declaration.function
                _faults[case] = find_fault(fusion, layer, written, route, backend, place, whole)
            if (fault := _faults[case]) and place == EXACT:
                return fault
            if fault:
                if backend != "auto":
                    refuse_or_warn(
                        f"The {fusion.name} fusion cannot be used {place}: {fault}.", backend
                    )
                return f"{place}, {fault}"
        return None


def _with_verdict(
    route: Route, layer: nn.Module, declaration: Declaration, forward: Any, reason: str | None
) -> Route:
    takes_recompute = _takes_recompute(forward)
    if reason:
        tiled = any(
            each.independent_axis
            for part in layer.modules()
            for each in getattr(part, "declared", {}).values()
        )
        return route._replace(reason=reason, recompute=not tiled, takes_recompute=takes_recompute)
    fusion = FUSIONS[declaration.fusion or ""]
    direct = forward is declaration.function and detour(layer) is None
    return route._replace(
        fusion=fusion.name,
        direct=direct,
        wholly_fused=direct and (not fusion.leaves or _all_fused(layer, route)),
        takes_recompute=takes_recompute,
        reason=None,
    )


def _all_fused(block: nn.Module, route: Route) -> bool:
    """Whether every layer of a block is stock, so that it is known what each does to its inputs."""
    routes = dict(route.inner)
    return all(child in routes and _is_stock(child, routes[child]) for child in block.children())


def _is_stock(layer: Any, route: Route) -> bool:
    if any(each.fusion for each in layer.declared.values()):
        return route.wholly_fused
    forward = fingerprint.unwrapped(vars(layer).get("forward", type(layer).forward))
    is_declared = any(forward is layer.declared[name].function for name in route.stock)
    return is_declared and detour(layer) is None


def _takes_recompute(forward: Any) -> bool:
    return inspect.isfunction(forward) and "recompute" in inspect.getargs(forward.__code__).args


def _hooks_below(root: nn.Module) -> tuple[tuple[dict[int, Any], dict[int, Any]], ...]:
    found = []
    for own in map(vars, root.modules()):
        for name in _FORWARD_TABLES:
            if hooks := {
                k: hook for k, hook in own[name].items() if not isinstance(hook, Observer)
            }:
                keywords = own[f"{name}_with_kwargs"]
                found += [(own[name], hooks), (keywords, dict(keywords))]
    return tuple(found)


def _kind(layer: nn.Module, facts: list[Facts]) -> str:
    """Equal only for layers whose code, shapes and options are equal, and that have no hooks."""
    parts: list[Any] = [next(_unique)] if global_hooks() else []
    for each in facts:
        digests = [fingerprint.reach_of(function).digests for function in each.functions]
        # Functions of the same text may have other values in their closures.
        serials = [_serials.setdefault(function, next(_unique)) for function in each.functions]
        parts += [each.found, digests, serials]
    for name, part in layer.named_modules():
        own = vars(part)
        tensors = (*own["_parameters"].items(), *own["_buffers"].items())
        parts += [name, type(part).__qualname__, [(k, x is None or x.shape) for k, x in tensors]]
        parts += [
            k for t in HOOK_TABLES for k, hook in own[t].items() if not isinstance(hook, Observer)
        ]
        for key, value in own.items():
            if key != "policy" and not key.startswith("_"):
                is_simple = isinstance(value, int | float | str | tuple | None)
                parts += [key, value if is_simple else next(_unique)]
    return digest(repr(parts))
