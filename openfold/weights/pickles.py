"""Reading `torch.save` files without running the code that a pickle can name."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from openfold.errors import InputError


class _Inert:
    """Takes the place of every class or function that torch does not know to be harmless.

    Checkpoints hold configs, loss scalers and the like beside their tensors. Those come out as
    plain bags of attributes, and nothing that the file names is imported or called.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


def _unpickle(path: Path, trust_pickle: bool) -> Any:
    """What a `torch.save` file holds, on the CPU. Only `trust_pickle` lets it run code."""
    is_archive = zipfile.is_zipfile(path)
    inspect = is_archive and not trust_pickle
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if inspect else []
    stand_ins = torch.serialization.safe_globals([(_Inert, name) for name in foreign])
    # Mapping the file leaves the optimizer's state, most of a checkpoint, unread. That takes the
    # file's name, which torch believes over its content.
    mmap = is_archive and path.suffix != ".safetensors"
    with stand_ins, open(path, "rb") as stream:
        source = path if mmap else stream
        return torch.load(source, map_location="cpu", weights_only=not trust_pickle, mmap=mmap)


def read_checkpoint(path: Path, trust_pickle: bool = False) -> dict[str, Any]:
    """A checkpoint's top-level dict."""
    try:
        content = _unpickle(path, trust_pickle)
    except pickle.UnpicklingError as error:
        if trust_pickle:
            raise
        raise InputError(
            f"{path} can only be read by unpickling it in full, which runs any code in it. "
            "If you trust its source, pass --trust_pickle (in Python, trust_pickle=True)"
        ) from error
    if trust_pickle and isinstance(content, torch.nn.Module):
        return content.state_dict()
    if isinstance(content, _Inert):
        raise InputError(
            f"{path} holds a pickled object, not a dict of tensors. If you trust its source, "
            "pass --trust_pickle (in Python, trust_pickle=True)"
        )
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a dict of tensors")
    return content


def pickled_setting(config: Any, key: str) -> Any:
    """A dotted key of an ml_collections config, real or inert, or None where it has none."""
    for part in key.split("."):
        config = getattr(config, "__dict__", {}).get("_fields", {}).get(part)
    return getattr(config, "_value", config)  # Linked settings sit inside a FieldReference.
