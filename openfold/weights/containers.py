"""Getting the tensors, and any settings stored with them, out of each kind of weight file."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from openfold.config import Settings
from openfold.errors import InputError
from openfold.settings.baseline import PRESET_VALUES
from openfold.weights import deepmind, zero
from openfold.weights.architecture import POINTWISE_HEADS, STRUCTURE_LAYERS
from openfold.weights.names import StateDict, without_prefix
from openfold.weights.pickles import pickled_setting, read_checkpoint

FORMAT_VERSION = 1
RUN_WEIGHTS = "weights.safetensors"
NOTES = "notes"
_PICKLE_MAGIC = b"\x80"
_PICKLED_HINTS = (
    STRUCTURE_LAYERS,
    POINTWISE_HEADS,
    "model.structure_module.trans_scale_factor",
    "model.template.use_unit_vector",
)


@dataclasses.dataclass(frozen=True)
class Contents:
    """`stored_config` and `preset_values` are in our own files only; `hints` are from others'."""

    tensors: StateDict
    stored_config: dict[str, Any] | None = None
    hints: Settings = dataclasses.field(default_factory=dict)
    preset_values: Settings | None = None  # see `settings.baseline`


def _check_version(version: object, path: Path) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version}; this release reads {FORMAT_VERSION}. "
            "Update OpenFold to open it"
        )


def _tensors(content: Any) -> StateDict:
    items = content.items() if isinstance(content, dict) else ()
    return without_prefix({k: v for k, v in items if isinstance(k, str) and isinstance(v, Tensor)})


def _read_safetensors(path: Path) -> Contents:
    with safe_open(path, framework="pt") as archive:
        metadata = archive.metadata() or {}
        tensors = _tensors({name: archive.get_tensor(name) for name in archive.offset_keys()})
    if "openfold_format" not in metadata:
        return Contents(tensors)
    _check_version(metadata["openfold_format"], path)
    preset_values = json.loads(metadata.get(PRESET_VALUES, "null"))
    return Contents(tensors, json.loads(metadata["config"]), preset_values=preset_values)


def read_notes(path: Path) -> dict[str, Any]:
    """What `save_weights` was given as `notes`. Empty for a missing file, and for any other."""
    try:
        with safe_open(path, framework="pt") as archive:
            notes = json.loads((archive.metadata() or {})[NOTES])
    except (OSError, SafetensorError, KeyError, ValueError, RecursionError):
        return {}
    return notes if isinstance(notes, dict) else {}


def _read_deepmind(path: Path) -> Contents:
    arrays = deepmind.read_npz(path)
    query = arrays.get(deepmind.POINTWISE_QUERY)
    hints = {} if query is None else {POINTWISE_HEADS: query.shape[1]}
    return Contents(deepmind.from_deepmind(arrays), hints=hints)


def _read_torch(path: Path, trust_pickle: bool, ema: bool) -> Contents:
    checkpoint = read_checkpoint(path, trust_pickle)
    is_ours = "openfold_format" in checkpoint
    if is_ours:
        _check_version(checkpoint["openfold_format"], path)
    averaged = _tensors((checkpoint.get("ema") or {}).get("params")) if ema else {}
    if "param_shapes" in checkpoint and "module" in checkpoint and not averaged:
        trained = zero.master_weights(path, checkpoint, trust_pickle)
    else:
        holders = ("state_dict", "module", "model", "params")
        trained = next((checkpoint[key] for key in holders if key in checkpoint), checkpoint)
    # The average may leave frozen parameters out.
    tensors = _tensors(trained) | averaged
    if is_ours:
        return Contents(tensors, checkpoint["config"], preset_values=checkpoint.get(PRESET_VALUES))
    arguments = checkpoint.get("hyper_parameters")
    config = arguments.get("config") if isinstance(arguments, dict) else None
    hints = {key: pickled_setting(config, key) for key in _PICKLED_HINTS}
    return Contents(tensors, hints={k: v for k, v in hints.items() if v is not None})


def weights_file(path: Path, ema: bool = True) -> Path:
    """The file that `path` stands for, which may be a run's or DeepSpeed's folder."""
    if not path.is_dir():
        return path
    if not (path / RUN_WEIGHTS).is_file():
        return zero.model_states_path(path)
    return path / RUN_WEIGHTS if ema else path / "checkpoints" / "last.ckpt"


def read_contents(path: Path, trust_pickle: bool, ema: bool) -> Contents:
    """Read a file, whose kind is told from its content, or a run's or DeepSpeed's folder."""
    path = weights_file(path, ema)
    with open(path, "rb") as stream:
        start = stream.read(64)
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            is_numpy = all(name.endswith(".npy") for name in archive.namelist())
        return _read_deepmind(path) if is_numpy else _read_torch(path, trust_pickle, ema)
    if start[8:10] == b'{"':
        return _read_safetensors(path)
    if start.startswith(_PICKLE_MAGIC):
        return _read_torch(path, trust_pickle, ema)
    raise InputError(
        f"{path} is not a .safetensors, .npz, .pt or .ckpt file: "
        + (f"it starts with {start[:40]!r}" if start else "it is empty")
    )
