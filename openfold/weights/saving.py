"""Writing weights as safetensors, as OpenFold's `.pt` or as DeepMind's `.npz`."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from ml_collections import ConfigDict
from torch import Tensor

from openfold.errors import InputError
from openfold.files import PathLike, atomic_write
from openfold.settings.baseline import PRESET_VALUES, preset_values_to_store
from openfold.settings.storage import config_to_dict
from openfold.weights.architecture import POINTWISE_HEADS, architecture_of, infer_config
from openfold.weights.containers import FORMAT_VERSION, NOTES
from openfold.weights.deepmind import to_deepmind
from openfold.weights.finetune import merged_state_dict
from openfold.weights.names import StateDict

logger = logging.getLogger(__name__)


def _write_safetensors(
    state: StateDict, config: ConfigDict, stream: IO[bytes], more: Mapping[str, Any]
) -> None:
    described = {"openfold_format": FORMAT_VERSION, "config": config_to_dict(config), **more}
    metadata = {name: json.dumps(value) for name, value in described.items()}
    stream.write(safetensors.torch.save(state, metadata))


def _write_pt(state: StateDict, config: ConfigDict, stream: IO[bytes], _: object) -> None:
    torch.save(state, stream)


def _write_npz(state: StateDict, config: ConfigDict, stream: IO[bytes], _: object) -> None:
    np.savez(stream, allow_pickle=False, **to_deepmind(state, config[POINTWISE_HEADS]))


_WRITERS = {".safetensors": _write_safetensors, ".pt": _write_pt, ".npz": _write_npz}


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: the name must end in one of {', '.join(_WRITERS)}")


def _warn_of_lost_settings(state: StateDict, config: ConfigDict, path: Path) -> None:
    """Only safetensors keeps the config; say which settings a reader would guess wrong."""
    hints = {POINTWISE_HEADS: config[POINTWISE_HEADS]} if path.suffix.lower() == ".npz" else {}
    guessed, _ = infer_config(state, path, hints)
    lost = [
        f"--set {key}={json.dumps(value)}"
        for key, value in architecture_of(config).items()
        if guessed[key] != value
        and (config.model.template.enabled or not key.startswith("model.template."))
    ]
    if lost:
        logger.warning("%s cannot store settings; load it with %s", path, " ".join(lost))


def plain_weights(state_dict: Mapping[str, Tensor], config: ConfigDict) -> StateDict:
    """A copy on the host, in fp32, with any LoRA adapters merged."""
    return {
        name: tensor.detach().to("cpu", torch.float32, copy=True).contiguous()
        for name, tensor in merged_state_dict(state_dict, config).items()
    }


def save_weights(
    state_dict: Mapping[str, Tensor],
    config: ConfigDict,
    path: PathLike,
    baseline: Mapping[str, Any] | None = None,
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Write fp32 weights, LoRA merged, in the layout that the name's ending asks for.

    `baseline` is the preset as it was when the run began; by default, as it is now. Only
    safetensors keeps that, and the `notes`.
    """
    path = Path(path)
    check_suffix(path)
    state = plain_weights(state_dict, config)
    more: dict[str, Any] = {PRESET_VALUES: preset_values_to_store(config, baseline)}
    more |= {NOTES: dict(notes)} if notes else {}
    writer = _WRITERS[path.suffix.lower()]
    with atomic_write(path, "wb") as stream:
        writer(state, config, stream, more)
    if writer is not _write_safetensors:
        _warn_of_lost_settings(state, config, path)
