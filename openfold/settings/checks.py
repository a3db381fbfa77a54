"""Refusing a config before any work is done with it."""

import difflib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from openfold import config as config_file
from openfold.errors import InputError
from openfold.settings.baseline import version_1
from openfold.settings.keys import flatten, unknown_key
from openfold.settings.legacy import RENAMED, accept_if_meaningless, say_once
from openfold.settings.limits import check_size
from openfold.settings.rules import declared_rules

_PACKAGE = Path(__file__).parent.parent
_LIKELY_A_SLIP = 0.85  # how alike a new name and an old one are


def check_config(config: ConfigDict) -> None:
    """Raise `InputError` for a misspelt key, an impossible value or settings that conflict."""
    rules, settings = declared_rules(), flatten(config)
    for key in sorted(rules.keys() - version_1()["defaults"].keys()):
        _check_new_key(key)
    for key, value in settings.items():
        if key in rules:
            rules[key].check(key, value)
            check_size(key, value, f"Setting {key}")
        elif key in RENAMED:
            raise InputError(f"Setting {key} is called {RENAMED[key]} here.")
        elif not accept_if_meaningless(key, value):
            raise unknown_key(key, rules)
    for conflict in _conflicts(settings):
        raise InputError(conflict)


@cache
def _words_in_code() -> frozenset[str]:
    """Outside config.py. A setting that is read at all is read by its name."""
    files = (path for path in _PACKAGE.rglob("*.py") if path != _PACKAGE / "config.py")
    return frozenset(re.findall(r"\w+", "\n".join(p.read_text("utf-8", "replace") for p in files)))


def _check_new_key(key: str) -> None:
    """A key that was added to config.py, and that no code names, is a slip or not yet in use."""
    parts = key.split(".")
    unread = next((at for at, part in enumerate(parts) if part not in _words_in_code()), None)
    if unread is None:
        return
    old = (other.split(".") for other in version_1()["defaults"])
    siblings = {
        other[unread] for other in old if other[:unread] == parts[:unread] and other[unread:]
    }
    if meant := difflib.get_close_matches(parts[unread], siblings, 1, _LIKELY_A_SLIP):
        closest = ".".join([*parts[:unread], *meant, *parts[unread + 1 :]])
        raise InputError(
            f"{config_file.__file__}: no code reads the setting {key!r}. Did you mean {closest!r}?"
        )
    if parts[0] != "loss":  # a script may bring that loss, and a run refuses one that nothing does
        say_once(f"Setting {key} is declared in config.py, but nothing in openfold/ reads it.")


def _conflicts(settings: dict[str, Any]) -> Iterator[str]:
    yield from _data_conflicts(settings)
    yield from _model_conflicts(settings)
    kernels = [f"globals.use_{name}" for name in ("lma", "flash", "deepspeed_evo_attention")]
    if len(chosen := [key for key in kernels if settings[key]]) > 1:
        yield f"Set at most one of {' and '.join(chosen)}."
    if settings.get("globals.cuda_graphs") and not settings["globals.compile"]:
        yield "globals.cuda_graphs needs globals.compile (--compile)."
    for key in (key for key in settings if key.startswith("globals.use_cuequivariance_")):
        if settings[key] and settings["globals.backend"] == "reference":
            yield f"{key} cannot act with globals.backend=reference, which runs all as written."
    if settings["globals.blocks_per_ckpt"] is None:
        if settings["globals.offload_activations"]:
            yield "globals.offload_activations needs globals.blocks_per_ckpt, which is null."
        if settings["globals.checkpointed_share"] < 1:
            yield "globals.checkpointed_share needs globals.blocks_per_ckpt, which is null."
    for key, low in settings.items():
        high = key.replace(".min_", ".max_")
        pair = (low, settings.get(high))
        if high != key and all(type(x) in (int, float) for x in pair) and low >= settings[high]:
            yield f"{key} ({low}) must be below {high} ({settings[high]})."


def _data_conflicts(settings: dict[str, Any]) -> Iterator[str]:
    if sum(v for key, v in settings.items() if key.startswith("data.common.masked_msa.")) > 1:
        yield "The probabilities in data.common.masked_msa add up to more than 1."
    if settings["data.predict.crop"] or settings["data.predict.crop_size"]:
        yield "data.predict.crop and crop_size cannot be set: a prediction covers every residue."
    if settings["data.eval.crop"] != (settings["data.eval.crop_size"] is not None):
        yield "Set data.eval.crop and data.eval.crop_size together, or neither."
    for mode in ("train", "eval", "predict"):
        clusters, templates = f"data.{mode}.max_msa_clusters", f"data.{mode}.max_templates"
        if (
            settings["data.common.reduce_msa_clusters_by_max_templates"]
            and settings[clusters] <= settings[templates]
        ):
            yield f"{clusters} must exceed {templates}, which this preset counts among them."


def _model_conflicts(settings: dict[str, Any]) -> Iterator[str]:
    multimer = settings["globals.is_multimer"]
    feature_widths = {
        "model.input_embedder.tf_dim": 21 if multimer else 22,
        "model.input_embedder.msa_dim": 49,
        "model.extra_msa.extra_msa_embedder.c_in": 25,
        "model.heads.experimentally_resolved.c_out": 37,
        "model.heads.masked_msa.c_out": 22 if multimer else 23,
    }
    for key, width in feature_widths.items():
        if settings[key] != width:
            variant = "multimer" if multimer else "monomer"
            yield f"{key} is {settings[key]}, but the {variant} features need {width}."
    if settings["loss.tm.weight"] > 0 and not settings["model.heads.tm.enabled"]:
        yield "loss.tm.weight is above 0, but model.heads.tm.enabled is false."
    if settings["model.heads.tm.enabled"] and settings["model.heads.tm.no_bins"] < 3:
        yield "model.heads.tm.no_bins must be 3 or more, for its bins to have a width."
    if settings["loss.chain_center_of_mass.weight"] > 0 and not multimer:
        yield "loss.chain_center_of_mass.weight is above 0, but this is not a multimer preset."
