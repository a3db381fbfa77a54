"""The one loader of weights, for every layout and every command."""

import copy
import dataclasses
import pickle
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from safetensors import SafetensorError
from torch import nn

from openfold.config import Settings, default_config, model_config
from openfold.errors import InputError
from openfold.files import PathLike
from openfold.model.model import AlphaFold
from openfold.settings.keys import flatten
from openfold.settings.overrides import apply_overrides
from openfold.settings.storage import config_from_dict
from openfold.weights import names
from openfold.weights.architecture import (
    TEMPLATES,
    TM_HEAD,
    apply_architecture,
    architecture_of,
    infer_config,
)
from openfold.weights.assign import LoadReport, assign_weights_, compare_weights, log_report
from openfold.weights.containers import read_contents
from openfold.weights.finetune import merged_state_dict

# What the readers of torch, NumPy and safetensors raise on a file that is cut or corrupt.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, SafetensorError, pickle.UnpicklingError),
    *(EOFError, RuntimeError, ValueError, LookupError, AttributeError, TypeError),
)
# How a run was executed says nothing of the machine that loads its weights.
_EXECUTION = (
    *("precision", "backend", "chunk_size", "compile", "autotune", "offload_inference"),
    *("blocks_per_ckpt", "checkpointed_share", "offload_activations"),
    *("use_lma", "use_flash", "use_deepspeed_evo_attention"),
)


@dataclasses.dataclass(frozen=True)
class LoadedWeights:
    """fp32 tensors under today's names, with any LoRA adapters merged.

    Attributes:
        config: The stored config, or else the nearest preset with the file's architecture.
        architecture: The settings of `config` that the file itself determines.
    """

    state_dict: names.StateDict
    config: ConfigDict
    architecture: Settings
    source: str


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def _restore_config(stored: Mapping[str, Any], path: Path) -> ConfigDict:
    try:
        config = config_from_dict(stored)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    defaults = default_config().globals
    config.globals.update({name: defaults[name] for name in _EXECUTION})
    return config


def read_weights(path: PathLike, trust_pickle: bool = False, ema: bool = True) -> LoadedWeights:
    """Read weights in any layout. No code in the file runs unless `trust_pickle` is set.

    A training checkpoint gives its averaged weights, or without `ema` the optimizer's own.
    """
    path = Path(path).expanduser()
    with _explaining_damage(path):
        contents = read_contents(path, trust_pickle, ema)
    state = {names.current_name(k): v.detach().float() for k, v in contents.tensors.items()}
    if names.ANCHOR not in state:
        held = names.summarize(state, 3) or "no tensors"
        raise InputError(f"{path} holds no AlphaFold2 network, but {held}")
    try:
        if contents.stored_config is None:
            return LoadedWeights(state, *infer_config(state, path, contents.hints), str(path))
        config = _restore_config(contents.stored_config, path)
        state = merged_state_dict(state, config)
    except KeyError as error:
        raise InputError(f"{path} lacks a parameter of the network: {error.args[0]}") from error
    config.finetune = default_config().finetune
    return LoadedWeights(state, config, architecture_of(config), str(path))


def adopt_architecture(
    config: ConfigDict, weights: LoadedWeights, keep: Collection[str] = (), train: bool = True
) -> ConfigDict:
    """Give `config` the widths and parts of `weights`, in place, and return it.

    The dotted keys in `keep` stay as they are. So does a config without templates, and, when
    training, one with a pTM head that the file lacks: both are steps of AlphaFold's recipe.
    """
    if config.globals.is_multimer != weights.config.globals.is_multimer:
        kind = "multimer" if weights.config.globals.is_multimer else "monomer"
        raise InputError(
            f"{weights.source} holds a {kind} network, which preset {config.preset!r} is not. "
            f"Choose a {kind} preset, such as {weights.config.preset}"
        )
    kept = {key: config[key] for key in flatten(config) if key in keep}
    architecture = dict(weights.architecture)
    architecture[TEMPLATES] &= config[TEMPLATES]
    architecture[TM_HEAD] |= config[TM_HEAD] and (train or TM_HEAD in kept)
    return apply_overrides(apply_architecture(config, architecture), kept)


def load_weights_(model: nn.Module, path: PathLike, trust_pickle: bool = False) -> LoadReport:
    """Load a file into a network that is already built, before any LoRA adapters are added."""
    weights = read_weights(path, trust_pickle)
    return assign_weights_(model, weights.state_dict, weights.source)


def model_from(
    weights: LoadedWeights, overrides: Mapping[str, Any] | None = None, preset: str | None = None
) -> AlphaFold:
    """The network of these weights in evaluation mode. `preset` gives other data settings."""
    if preset is None:
        config = copy.deepcopy(weights.config)
    else:
        config = adopt_architecture(model_config(preset), weights, train=False)
    apply_overrides(config, overrides or {})
    with torch.device("meta"):  # Drawing initial values would take longer than reading the file.
        model = AlphaFold(config)
    expected = model.state_dict()
    state = names.with_fusion(weights.state_dict, names.is_fused(expected))
    report = compare_weights(expected, state, weights.source)
    if report.missing:
        listed = names.summarize(report.missing)
        raise InputError(f"{weights.source} lacks {listed}, which the settings turn on")
    log_report(report, weights.source)
    model.load_state_dict({name: state[name].clone() for name in expected}, assign=True)
    return model.eval()


def load_model(
    path: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    preset: str | None = None,
    trust_pickle: bool = False,
) -> AlphaFold:
    """The network in a weight file, ready to predict. `overrides` are dotted settings."""
    return model_from(read_weights(path, trust_pickle), overrides, preset)
