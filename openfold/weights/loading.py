"""The one loader of weights, for every layout and every command."""

import copy
import dataclasses
import logging
import pickle
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from safetensors import SafetensorError
from torch import nn

from openfold.config import Settings, assign, model_config, settle_auto
from openfold.errors import InputError
from openfold.files import PathLike
from openfold.model.model import AlphaFold
from openfold.settings.baseline import listed
from openfold.settings.keys import flatten
from openfold.settings.overrides import apply_overrides
from openfold.settings.presets import preset_for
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
from openfold.weights.edits import (
    Edits,
    as_defined_today,
    changes_shapes,
    edited_architecture,
    saved_config,
)
from openfold.weights.finetune import merged_state_dict

logger = logging.getLogger(__name__)

# What the readers of torch, NumPy and safetensors raise on a file that is cut or corrupt.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, SafetensorError, pickle.UnpicklingError),
    *(EOFError, RuntimeError, ValueError, LookupError, AttributeError, TypeError),
)


@dataclasses.dataclass(frozen=True)
class LoadedWeights:
    """fp32 tensors under today's names, with any LoRA adapters merged.

    Attributes:
        config: The file's preset as config.py now defines it, with the stored values that differed
            from it. For a file without settings, the nearest preset with its architecture.
        architecture: The settings of `config` that the file itself determines.
        edits: What became of the edits of config.py since the file was saved.
    """

    state_dict: names.StateDict
    config: ConfigDict
    architecture: Settings
    source: str
    edits: Edits = dataclasses.field(default_factory=Edits)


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
        try:
            saved = saved_config(contents.stored_config, str(path))
            config, edits = as_defined_today(saved, contents.stored_config, contents.preset_values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        state = merged_state_dict(state, saved)
    except KeyError as error:
        raise InputError(f"{path} lacks a parameter of the network: {error.args[0]}") from error
    return LoadedWeights(state, config, architecture_of(config), str(path), edits)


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


def settings_for(
    weights: LoadedWeights,
    preset: ConfigDict | None = None,
    *,
    train: bool,
    partial: bool = False,
) -> ConfigDict:
    """The settings with which to use weights: their own, or those of `preset` made to fit them.

    An edit of config.py acts unless it changes a parameter's shape; with `partial`, even then. The
    edits that act, and those that do not, are logged.
    """
    edits = weights.edits
    if preset is None:
        config = copy.deepcopy(weights.config)
        wanted = edits.reshaping
        for key, value in wanted.items():
            assign(config, key, value)
        edits.log(weights.source)
    else:
        config, wanted = preset, edited_architecture(preset, weights.architecture, edits)
    of_network = {key: value for key, value in wanted.items() if not key.startswith("loss.")}
    keep = [k for k, v in of_network.items() if partial or not changes_shapes(weights.config, k, v)]
    if preset is not None or wanted:
        adopt_architecture(config, weights, keep, train)
    if held := {k: (config[k], v) for k, v in wanted.items() if config[k] != v}:
        logger.warning(
            "These edits of config.py would change the parameters in %s, so they act only with "
            "--partial_weights:%s",
            *(weights.source, listed(held, "{}, not {}")),
        )
    return config


def load_weights_(
    model: nn.Module, path: PathLike, trust_pickle: bool = False, *, partial: bool = False
) -> LoadReport:
    """Load a file into a network that is already built, before any LoRA adapters are added.

    With `partial`, parameters that the file lacks, or has in another shape, are left as they are.
    """
    weights = read_weights(path, trust_pickle)
    return assign_weights_(model, weights.state_dict, weights.source, partial)


def _has_meta_tensors(model: nn.Module) -> bool:
    attributes = (x for part in model.modules() for x in vars(part).values())
    tensors = (*model.parameters(), *model.buffers(), *attributes)
    return any(isinstance(x, torch.Tensor) and x.is_meta for x in tensors)


def model_from(
    weights: LoadedWeights,
    overrides: Mapping[str, Any] | None = None,
    preset: str | None = None,
    *,
    partial: bool = False,
    build: Callable[[ConfigDict], AlphaFold] = AlphaFold,
) -> AlphaFold:
    """The network of these weights in evaluation mode. `preset` gives other data settings."""
    preset = preset_for(preset, overrides)
    named = None if preset is None else model_config(preset)
    config = settings_for(weights, named, train=False, partial=partial)
    settle_auto(apply_overrides(config, overrides or {}))
    with torch.device("meta"):  # Drawing initial values would take longer than reading the file.
        model = build(config)
    expected = model.state_dict()
    state = names.with_fusion(weights.state_dict, names.is_fused(expected))
    report = compare_weights(expected, state, weights.source, partial)
    if report.missing and not partial:
        lacking = names.summarize(report.missing)
        raise InputError(f"{weights.source} lacks {lacking}, which the settings turn on")
    log_report(report, weights.source)
    loaded = {
        name: state[name].to(x.dtype, copy=True)
        for name, x in expected.items()
        if name not in report.missing
    }
    model.load_state_dict(loaded, strict=False, assign=True)
    if _has_meta_tensors(model):  # untrained parts, or constants that an edited layer made
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            model = build(config)
        model.load_state_dict(loaded, strict=False)
    return model.eval()


def load_model(
    path: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    preset: str | None = None,
    trust_pickle: bool = False,
    partial: bool = False,
    build: Callable[[ConfigDict], AlphaFold] = AlphaFold,
) -> AlphaFold:
    """The network in a weight file, ready to predict. `overrides` are dotted settings."""
    return model_from(
        read_weights(path, trust_pickle), overrides, preset, partial=partial, build=build
    )
