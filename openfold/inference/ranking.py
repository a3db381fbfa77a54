"""A target's ranking file, which also tells a rerun whether the target is finished."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from openfold.errors import InputError
from openfold.files import read_json, write_json
from openfold.np.prediction import Prediction

RANKING_FORMAT = 1


def fingerprint(*values: Any) -> str:
    """A digest of arrays, tensors, plain values, and containers and records of them."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            add(value.detach().cpu().numpy())
        elif isinstance(value, np.ndarray):
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(value.tobytes())
        elif dataclasses.is_dataclass(value):
            add(vars(value))
        elif isinstance(value, Mapping):
            add(sorted(value.items()))
        elif isinstance(value, list | tuple):
            digest.update(f"[{len(value)}".encode())
            for item in value:
                add(item)
        else:
            digest.update(json.dumps([value]).encode())

    add(values)
    return digest.hexdigest()


def describe(prediction: Prediction, weights: Path, files: Mapping[str, str]) -> dict[str, Any]:
    """One prediction's entry. `files` are relative to the ranking file."""
    return {
        "ranking_score": prediction.ranking_score,
        "mean_plddt": prediction.mean_plddt,
        "ptm": prediction.ptm,
        "iptm": prediction.iptm,
        "weights": str(weights),
        "seed": prediction.seed,
        "files": dict(files),
    }


def write_ranking(path: Path, name: str, inputs: str, entries: Iterable[dict[str, Any]]) -> None:
    """Best first. Written last of a target's files, so that it vouches for the rest."""
    ranked = sorted(entries, key=lambda entry: -entry["ranking_score"])
    content = {
        "openfold_format": RANKING_FORMAT,
        "target": name,
        "inputs": inputs,
        "predictions": [{"rank": rank, **entry} for rank, entry in enumerate(ranked, 1)],
    }
    write_json(path, content)


def read_ranking(path: Path) -> dict[str, Any] | None:
    """None where the file is absent or unreadable, so that the target is predicted again."""
    try:
        content = read_json(path)
        version = int(content["openfold_format"])
    except (ValueError, LookupError, TypeError):
        return None
    if version > RANKING_FORMAT:
        raise InputError(
            f"{path} has format version {version}; this release reads {RANKING_FORMAT}. "
            "Update OpenFold, or choose another output folder"
        )
    return content
