"""Recording today's layers and ops as the stock ones, for whoever has changed a fusion to match."""

import json
from typing import Any

import torch

from openfold.config import model_config
from openfold.execution.facts import Facts
from openfold.execution.fusions.blocks import FUSIONS
from openfold.execution.report import fusable_layers
from openfold.execution.routes import forget_checks
from openfold.files import write_json
from openfold.model.model import AlphaFold
from openfold.ops import fingerprint, registry
from openfold.ops.checking import EXACT
from openfold.ops.policy import ExecutionPolicy, set_policy

# Between them, these have every variant of every layer.
_PRESETS = ("tiny", "tiny_multimer")


def _models() -> list[AlphaFold]:
    with torch.device("meta"):
        return [AlphaFold(model_config(preset)) for preset in _PRESETS]


def current_record() -> dict[str, Any]:
    functions: list[Any] = [registry.PRIMITIVES[op].definition for op in registry.BACKENDS]
    layers: dict[str, dict[str, str]] = {}
    for layer in (part for model in _models() for part in model.modules()):
        for name, declared in getattr(layer, "declared", {}).items():
            leaves = FUSIONS[declared.fusion].leaves if declared.fusion else ()
            facts = Facts(layer, declared.function, leaves)
            layers.setdefault(name, {}).update(facts.found)
            functions += facts.functions
    code = {k: v for f in functions for k, v in fingerprint.reach_of(f).digests.items()}
    return json.loads(json.dumps({"code": code, "layers": layers}, sort_keys=True))


def record() -> list[str]:
    """Write the record, unless some fast code no longer matches. Returns how each does not."""
    found, kept = current_record(), dict(fingerprint.recorded())
    fingerprint.recorded().update(found)
    forget_checks()
    faults = [
        f"The portable back end of {op}: {fault}"
        for op in registry.BACKENDS
        if (fault := registry.find_fault(op, "portable", EXACT))
    ]
    for model in _models():
        set_policy(model, ExecutionPolicy(keep_intermediates=True))  # both kernels are checked
        layers = fusable_layers(model, EXACT).values()
        faults += [f"{type(layer).__name__}: {r.reason}" for layer, r in layers if r.reason]
    if faults:
        fingerprint.recorded().update(kept)
    else:
        write_json(fingerprint.RECORD, found)
    return list(dict.fromkeys(faults))
