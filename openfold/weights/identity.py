"""Telling one set of weights from another."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from openfold.weights.containers import weights_file
from openfold.weights.loading import LoadedWeights


def tensors_sha256(state: Mapping[str, Tensor]) -> str:
    """The same for a file that is written again with other metadata, or in another layout."""
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(f"{name}{list(state[name].shape)}".encode())
        digest.update(state[name].contiguous().numpy().data)
    return digest.hexdigest()


def identify(weights: LoadedWeights) -> dict[str, str]:
    """`sha256` is what `sha256sum` prints for `file`."""
    file = weights_file(Path(weights.source))
    with open(file, "rb") as stream:
        of_file = hashlib.file_digest(stream, "sha256").hexdigest()
    return {
        "given": weights.source,
        "file": str(file.resolve()),
        "sha256": of_file,
        "tensors_sha256": tensors_sha256(weights.state_dict),
    }
