"""The optimizer that `config.optimizer` describes, with its groups of parameters."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ml_collections import ConfigDict
from torch import nn

from openfold.allowed import split_factor
from openfold.training.optimizers.adam import FusedAdam
from openfold.training.optimizers.muon import Muon
from openfold.weights.finetune import select_parameters

log = logging.getLogger(__name__)


class _Treatment(NamedTuple):
    rate_factor: float
    weight_decay: float
    orthogonal: bool


def build_optimizer(model: nn.Module, settings: ConfigDict) -> FusedAdam:
    parameters = dict(model.named_parameters())
    trained = {name: p for name, p in parameters.items() if p.requires_grad}
    factors = _rate_factors(parameters, settings)
    matrices = _hidden_matrices(parameters, settings) if settings.name == "muon" else set()
    groups = defaultdict(list)
    for name, parameter in trained.items():
        factor = factors.get(name, 1.0) * (settings.muon.rate_factor if name in matrices else 1.0)
        decays = settings.decay_norms_and_biases or parameter.ndim > 1
        treatment = _Treatment(factor, settings.weight_decay * decays, name in matrices)
        groups[treatment].append(parameter)
    kind = Muon if matrices else FusedAdam
    return kind([{"params": members, **key._asdict()} for key, members in groups.items()], settings)


def _rate_factors(parameters: Mapping[str, nn.Parameter], settings: ConfigDict) -> dict[str, float]:
    """Where patterns overlap, the later one holds."""
    owners: dict[str, str] = {}
    for item in settings.rate_factors:
        names = select_parameters([*parameters], split_factor(item)[:1], "optimizer.rate_factors")
        owners |= {name: item for name in names if parameters[name].requires_grad}
    for item in settings.rate_factors:
        if item not in owners.values():
            log.warning(
                "%r in optimizer.rate_factors has no effect: its parameters are frozen, or a "
                "later pattern takes them.",
                item,
            )
    return {name: split_factor(item)[1] for name, item in owners.items()}


def _hidden_matrices(parameters: Mapping[str, nn.Parameter], settings: ConfigDict) -> set[str]:
    """Thin matrices map to or from a few numbers with a meaning each, which Adam suits better."""
    least = settings.muon.min_size
    excluded = select_parameters([*parameters], settings.muon.exclude, "optimizer.muon.exclude")
    matrices = {
        name
        for name, p in parameters.items()
        if p.requires_grad and p.ndim == 2 and min(p.shape) >= least and name not in excluded
    }
    if not matrices:
        log.warning(
            "Muon has no effect: it finds no trained matrix of at least %d x %d "
            "(optimizer.muon.min_size and exclude). Adam trains everything.",
            *(least, least),
        )
    return matrices
