"""Saying what a model will run: each op's back end, and the layers that have lost their fusion."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from openfold.execution.facts import Facts
from openfold.execution.fusions.blocks import FUSIONS
from openfold.execution.layer import Route
from openfold.execution.routes import is_news, route_of
from openfold.ops import primitives, registry
from openfold.ops.checking import Place
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.steps import Steps, triton_steps

logger = logging.getLogger(__name__)


def _flattened(module: nn.Module, route: Route) -> Iterator[tuple[nn.Module, Route]]:
    yield module, route
    for inner in route.inner:
        yield from _flattened(*inner)


def fusable_layers(model: nn.Module, place: Place) -> dict[str, tuple[nn.Module, Route]]:
    """Each layer that has a fusion, used or not, by its path."""
    paths = {module: path for path, module in model.named_modules()}
    found = list(_flattened(model, route_of(model, place)))
    del vars(model)["_survey"]  # it is not asked again, and would keep replaced parameters alive
    return {paths[layer]: (layer, route) for layer, route in found if route.fusion or route.reason}


def edits_in(model: nn.Module) -> Iterator[str]:
    """How its layers differ from the stock ones, by their code and parts alone. Nothing is run."""
    for layer in model.modules():
        for declared in getattr(layer, "declared", {}).values():
            leaves = FUSIONS[declared.fusion].leaves if declared.fusion else ()
            if difference := Facts(layer, declared.function, leaves).first_difference():
                yield difference


def announce(model: nn.Module, policy: ExecutionPolicy, device: torch.device) -> None:
    """Run the checks for a model under `policy`, and log one line, and one for each lost fusion."""
    place = Place(device, policy.compute_dtype)
    ops = [name for name in registry.PRIMITIVES if hasattr(primitives, name)]
    backends = [f"{op} {registry.backend_in_use(op, policy.backend, place)}" for op in ops]
    if steps := triton_steps(policy.backend, *place):
        backends += [
            f"{step} {'triton' if step in steps else 'portable'}" for step in Steps._fields
        ]
    layers = fusable_layers(model, place)
    by_nvidia = dict.fromkeys(route.fusion for _, route in layers.values() if route.cuequivariance)
    backends += [f"{name} cuequivariance" for name in by_nvidia]
    fused = sum(bool(route.fusion) for _, route in layers.values())
    count = f"{fused} of {len(layers)} layers fused" if layers else "no layer is fused"
    logger.info("Back ends %s: %s; %s.", place, ", ".join(backends), count)
    lost, news = defaultdict(list), set()
    for path, (layer, route) in layers.items():
        lost[route.reason].append(path)
        if is_news(layer, route):
            news.add(route.reason)
    for reason in filter(news.__contains__, lost):
        logger.warning("%s as written, not fused: %s.", _subject(lost[reason]), reason)


def _subject(paths: list[str]) -> str:
    if len(paths) == 1:
        return f"{paths[0]} runs"
    names = dict.fromkeys(re.sub(r"\.\d+", ".*", path).rpartition(".*.")[2] for path in paths)
    return f"{len(paths)} layers ({', '.join(names)}) run"
