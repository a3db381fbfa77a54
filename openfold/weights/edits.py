"""Bringing the edits of config.py to the settings that were stored with weights."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from ml_collections import ConfigDict

from openfold.config import PRESETS, Settings, assign, default_config, model_config
from openfold.errors import InputError
from openfold.model.model import AlphaFold
from openfold.settings import baseline
from openfold.settings.checks import check_config
from openfold.settings.keys import flatten
from openfold.settings.rules import declared_rules
from openfold.settings.storage import config_from_dict, stored_settings
from openfold.weights.architecture import TM_HEAD

logger = logging.getLogger(__name__)

# How a run was executed says nothing of the machine that loads its weights.
_EXECUTION = (
    *("precision", "backend", "chunk_size", "compile", "autotune", "offload_inference"),
    *("blocks_per_ckpt", "checkpointed_share", "offload_activations", "keep_intermediates"),
    *("use_lma", "use_flash", "use_deepspeed_evo_attention", "cuda_graphs"),
    *("use_cuequivariance_attention", "use_cuequivariance_multiplicative_update"),
)
_TM_WEIGHT = "loss.tm.weight"
Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Edits:
    """What became of each edit of a preset since weights were saved with it."""

    applied: Changes = field(default_factory=dict)  # the stored value and today's
    shadowed: Changes = field(default_factory=dict)  # that run's own value stays
    reshaping: Settings = field(default_factory=dict)  # not applied: the weights would not fit
    chosen: frozenset[str] = frozenset()  # every key that the run had set for itself

    def log(self, source: str) -> None:
        if self.applied:
            lines = baseline.listed(self.applied)
            logger.info("config.py has changed these settings since %s was saved:%s", source, lines)
        if self.shadowed:
            logger.warning(
                "The run that saved %s had set these itself, so their edits in config.py act only "
                "with --config_preset or --set:%s",
                *(source, baseline.listed(self.shadowed, "{}, not {}")),
            )


def _is_of_that_run(key: str) -> bool:
    return key.startswith("finetune.") or key.removeprefix("globals.") in _EXECUTION


def saved_config(stored: Mapping[str, Any], source: str) -> ConfigDict:
    """The settings as they were saved, without those that config.py no longer declares."""
    settings, declared = stored_settings(stored), declared_rules()
    if gone := sorted(settings.keys() - declared.keys()):
        logger.warning("%s has settings that config.py lacks: %s.", source, ", ".join(gone))
    kept = {key: value for key, value in settings.items() if key in declared}
    return config_from_dict({"format_version": stored["format_version"], **kept})


def _shapes(config: ConfigDict) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: x.shape for name, x in AlphaFold(config).state_dict().items()}


def changes_shapes(config: ConfigDict, key: str, value: Any) -> bool:
    """Whether the network has other parameters with this value, or cannot be built with it."""
    edited = copy.deepcopy(config)
    assign(edited, key, value)
    if flatten(edited.model) == flatten(config.model):
        return False
    try:
        return _shapes(edited) != _shapes(config)
    except InputError:
        return True


def as_defined_today(
    saved: ConfigDict, stored: Mapping[str, Any], preset_values: Mapping[str, Any] | None
) -> tuple[ConfigDict, Edits]:
    """The preset as config.py now defines it, plus the values that differed from it when saved."""
    is_known = saved.preset in PRESETS
    today = flatten(model_config(saved.preset) if is_known else default_config())
    in_file, before = stored_settings(stored), flatten(saved)
    then = baseline.preset_when_saved(
        {k: v for k, v in before.items() if k in in_file}, preset_values
    )
    chosen = frozenset(k for k, v in then.items() if before[k] != v and not _is_of_that_run(k))
    edited = {k: v for k, v in baseline.edits_since(then).items() if not _is_of_that_run(k)}
    reshaping = {k: v for k, v in edited.items() if k not in chosen and changes_shapes(saved, k, v)}
    if TM_HEAD in reshaping and _TM_WEIGHT in edited:  # the loss goes with its head
        reshaping[_TM_WEIGHT] = edited[_TM_WEIGHT]
    staying = chosen | reshaping.keys()
    config = copy.deepcopy(saved)
    for key, value in today.items():
        if _is_of_that_run(key) or key in edited or (is_known and key not in in_file):
            assign(config, key, value)
    for key in staying:  # afterwards, since a key may be linked to another
        assign(config, key, before[key])
    check_config(config)
    after = flatten(config)
    applied = {k: (before[k], after[k]) for k in edited if before[k] != after[k]}
    shadowed = {k: (after[k], v) for k, v in edited.items() if k in chosen and after[k] != v}
    return config, Edits(applied, shadowed, reshaping, chosen)


def edited_architecture(
    preset: ConfigDict, architecture: Mapping[str, Any], edits: Edits
) -> Settings:
    """The settings of the network that were edited in a preset and differ from the weights'."""
    released, settings = baseline.preset_in_version_1(preset.preset), flatten(preset)
    return {
        key: settings[key]
        for key, value in architecture.items()
        if settings[key] not in (value, released.get(key, value)) and key not in edits.chosen
    }
