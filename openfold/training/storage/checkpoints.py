"""Checkpoint files: one for the whole job, with no trace of how many ranks wrote it."""

import logging
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import nn

from openfold.errors import InputError
from openfold.files import atomic_write
from openfold.settings.storage import config_differences, config_from_dict

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PARTS = {"config", "run", "global_step", "state_dict", "ema", "adam", "loss_scaler", "progress"}
_LOAD_ERRORS = (RuntimeError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)
_WEIGHTS_ONLY = "To start a new run from its weights, give it as --init_weights."


class DamagedCheckpoint(InputError):
    """A file that is cut short or corrupt, as opposed to a whole one that cannot be used."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]
    known_to_be_newest: bool = False

    @property
    def step(self) -> int:
        return self.state["global_step"]

    @property
    def config(self) -> ConfigDict:
        return config_from_dict(self.state["config"])

    def load_weights_(self, model: nn.Module) -> None:
        saved = {name.removeprefix("model."): t for name, t in self.state["state_dict"].items()}
        shapes, wanted = ({n: t.shape for n, t in s.items()} for s in (saved, model.state_dict()))
        differing = sorted({name for name, _ in shapes.items() ^ wanted.items()})
        if differing:
            raise InputError(
                f"{self.path} holds another network than these settings build: {len(differing)} "
                f"parameters differ, such as {differing[0]}. Resume with the settings of that "
                f"run. {_WEIGHTS_ONLY}"
            )
        model.load_state_dict(saved)

    def changes(self, config: ConfigDict, run: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Each setting and flag that differs now, with its old and new values."""
        before = self.state["run"]
        pairs = {name: (before.get(name), run.get(name)) for name in before | dict(run)}
        flags = {name: (old, new) for name, (old, new) in pairs.items() if old != new}
        return config_differences(self.config, config) | flags


def write_tensors(content: Mapping[str, Any], path: Path) -> None:
    """Replace `path` atomically with a versioned file that loads without running code."""
    try:
        with atomic_write(path, "wb") as stream:
            torch.save({"openfold_format": FORMAT_VERSION, **content}, stream)
    except (OSError, RuntimeError) as error:  # torch reports a failed write in its own words
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise InputError(f"Cannot write {path}: {getattr(cause, 'strerror', cause)}.") from error


def read_tensors(path: Path, *, verify: bool = True) -> dict[str, Any]:
    """Read what `write_tensors` wrote. Tensors are mapped, so a look at the rest is quick."""
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip() is not None:  # torch.load ignores the checksums
                raise zipfile.BadZipFile("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        return {}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except _LOAD_ERRORS as error:
        cause = str(error).splitlines()[0]
        raise DamagedCheckpoint(f"{path} is damaged or cut short ({cause}).") from error
    version = content.get("openfold_format") if isinstance(content, dict) else None
    if version not in (None, FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version!r}; this release reads {FORMAT_VERSION}. "
            "Update OpenFold to open it."
        )
    return content if version else {}


def read_checkpoint(path: Path, *, verify: bool = True) -> Checkpoint:
    foreign = path.is_dir() or (path.is_file() and path.suffix in (".safetensors", ".npz"))
    state = {} if foreign else read_tensors(path, verify=verify)
    if not state.keys() >= _PARTS:
        raise InputError(f"{path} is not a checkpoint that this trainer wrote. {_WEIGHTS_ONLY}")
    return Checkpoint(path, state)


def _by_age(folder: Path) -> list[Checkpoint]:
    """The checkpoints that open, the newest first. Their checksums are not yet verified."""
    found = []
    for path in sorted(folder.glob("*.ckpt")):
        try:
            found.append(read_checkpoint(path, verify=False))
        except DamagedCheckpoint as error:
            log.warning("%s It is passed over.", error)
    return sorted(found, key=lambda c: (c.step, c.path.name == "last.ckpt"), reverse=True)


def saved_step(path: Path, *, verify: bool = False) -> int:
    """The step of the checkpoint at `path`, or -1 if there is none that opens."""
    try:
        return read_checkpoint(path, verify=verify).step
    except InputError:
        return -1


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """The whole checkpoint with the highest step, or None if the folder has no checkpoints."""
    for candidate in _by_age(folder):
        try:
            return replace(read_checkpoint(candidate.path), known_to_be_newest=True)
        except DamagedCheckpoint as error:
            log.warning("%s It is passed over.", error)
    if any(folder.glob("*.ckpt")):
        raise InputError(f"No checkpoint in {folder} is whole. To start again, use a new folder.")
    return None
