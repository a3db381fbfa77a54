"""Refusing a config before any work is done with it."""

from collections.abc import Iterable, Iterator
from typing import Any

from ml_collections import ConfigDict

from openfold import config as config_file
from openfold.errors import InputError, nearest
from openfold.settings.keys import flatten, leaf_name, unknown_key
from openfold.settings.legacy import RENAMED, accept_if_meaningless
from openfold.settings.rules import RULES, SECTIONS, check_value


def check_config(config: ConfigDict) -> None:
    """Raise `InputError` for a misspelt key, an impossible value or settings that conflict."""
    defaults = flatten(config_file.default_config())
    settings = flatten(config)
    for key, value in settings.items():
        if key in RENAMED:
            raise InputError(f"Setting {key} is called {RENAMED[key]} here.")
        if key in defaults and leaf_name(key) in RULES:
            check_value(key, value)
        elif not accept_if_meaningless(key, value):
            if key in defaults:
                raise _misspelt_default(key, leaf_name(key), RULES)
            raise unknown_key(key, defaults)
    _check_sections(defaults)
    for conflict in _conflicts(settings):
        raise InputError(conflict)


def _check_sections(settings: dict[str, Any]) -> None:
    for key in settings:
        for section in key.split(".")[:-1]:
            if section not in SECTIONS:
                raise _misspelt_default(key, section, SECTIONS)


def _misspelt_default(key: str, part: str, valid: Iterable[str]) -> InputError:
    closest = ".".join(nearest(part, valid) if name == part else name for name in key.split("."))
    return InputError(
        f"{config_file.__file__}: unknown setting {key!r}. Did you mean "
        f"{closest!r}? A new setting needs an entry in "
        "openfold/settings/rules.py."
    )


def _conflicts(settings: dict[str, Any]) -> Iterator[str]:
    yield from _data_conflicts(settings)
    yield from _model_conflicts(settings)
    kernels = [f"globals.use_{name}" for name in ("lma", "flash", "deepspeed_evo_attention")]
    if len(chosen := [key for key in kernels if settings[key]]) > 1:
        yield f"Set at most one of {' and '.join(chosen)}."
    if settings["globals.blocks_per_ckpt"] is None:
        if settings["globals.offload_activations"]:
            yield "globals.offload_activations needs globals.blocks_per_ckpt, which is null."
        if settings["globals.checkpointed_share"] < 1:
            yield "globals.checkpointed_share needs globals.blocks_per_ckpt, which is null."
    for key, low in settings.items():
        high = key.replace(".min_", ".max_")
        if high != key and high in settings and low >= settings[high]:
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
    if settings["loss.chain_center_of_mass.weight"] > 0 and not multimer:
        yield "loss.chain_center_of_mass.weight is above 0, but this is not a multimer preset."
