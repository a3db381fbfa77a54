"""Padding compact samples into a batch that is cheap to send, pin and save."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import safetensors.torch
import torch
from ml_collections import ConfigDict
from torch import Tensor

from openfold.data.featurize import Sample
from openfold.data.transforms.passes import NO_ROW, cluster_count
from openfold.errors import InputError
from openfold.features import EXTRA, MSA, RES, SCHEMA, TEMPLATE, Feature, pad_and_stack
from openfold.files import PathLike, atomic_write
from openfold.settings.crop import crop_in_effect

_FORMAT = 1
_ROW = "row"  # of the table that holds every MSA row in use
_MEMBER = "member"  # a row's share in a cluster

# The model's own features travel in narrower dtypes; these others exist only in compact form.
COMPACT_SCHEMA = SCHEMA | {
    "msa_tokens": Feature((_ROW, RES), torch.uint8),
    "msa_deletions": Feature((_ROW, RES), torch.uint8),
    "masked_msa": Feature((MSA, RES), torch.uint8, per_pass=True),
    "centre_rows": Feature((MSA,), torch.int32, NO_ROW, per_pass=True),
    "centre_divisor": Feature((), torch.int32, per_pass=True),
    "extra_rows": Feature((EXTRA,), torch.int32, NO_ROW, per_pass=True),
    "member_rows": Feature((_MEMBER,), torch.int32, NO_ROW, per_pass=True),
    "member_clusters": Feature((_MEMBER,), torch.int32, per_pass=True),
    "member_ties": Feature((_MEMBER,), torch.int32, per_pass=True),
}


@dataclass(eq=False)
class CompactBatch:
    """What `expand` turns into the model's batch.

    A weight is 1, or 0 for a filler that only keeps a rank in step. `failures` holds the name and
    cause of each bad chain met on the way to this batch. `step` is its optimizer step in training.
    """

    names: tuple[str, ...]
    tensors: dict[str, Tensor]
    weights: Tensor
    failures: tuple[tuple[str, str], ...] = ()
    notices: tuple[str, ...] = ()
    step: int | None = None

    def __len__(self) -> int:
        return len(self.names)

    @property
    def passes(self) -> int:
        return self.tensors["centre_rows"].shape[-1]

    @property
    def skipped(self) -> int:
        return len(self.failures)

    def to(self, device: torch.device | str, non_blocking: bool = True) -> CompactBatch:
        # A copy to the host that does not block could be read before it is done.
        non_blocking = non_blocking and torch.device(device).type == "cuda"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> CompactBatch:
        return self._map(Tensor.pin_memory)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, which loads without running code."""
        host = self.to("cpu")
        header = json.dumps({"format": _FORMAT, "names": self.names, "step": self.step})
        tensors = host.tensors | {"weights": host.weights}
        with atomic_write(path, "wb") as stream:
            stream.write(safetensors.torch.save(tensors, {"openfold_batch": header}))

    @classmethod
    def load(cls, path: PathLike) -> CompactBatch:
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["openfold_batch"])
            if header["format"] > _FORMAT:
                raise InputError(f"{path}: saved by a newer OpenFold; upgrade to read it.")
            tensors = safetensors.torch.load_file(path)
            weights = tensors.pop("weights")
            return cls(tuple(header["names"]), tensors, weights, step=header["step"])
        except (OSError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
            raise InputError(f"{path}: not a saved batch ({error})") from error

    def __reduce__(self) -> tuple[Any, ...]:
        # As arrays, a batch goes through the workers' pipe in one piece. As tensors, it would take
        # a file descriptor and a round trip for each feature, and room in /dev/shm.
        arrays = self._map(lambda tensor: tensor.cpu().numpy())
        return _from_arrays, tuple(getattr(arrays, field.name) for field in fields(self))

    def _map(self, convert: Callable[[Any], Any]) -> CompactBatch:
        tensors = {name: convert(tensor) for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, weights=convert(self.weights))


def _from_arrays(*values: Any) -> CompactBatch:
    return CompactBatch(*values)._map(torch.from_numpy)


def largest_sizes(config: ConfigDict, mode: str) -> dict[str, int]:
    """The most rows, templates and, if there is a crop, residues that a sample can have."""
    data = config.data[mode]
    sizes = {MSA: cluster_count(config, mode), EXTRA: data.max_extra_msa}
    sizes[TEMPLATE] = data.max_templates if config.data.common.use_templates else 0
    crop = crop_in_effect(config, mode)
    return sizes if crop is None else sizes | {RES: crop}


def collate(samples: Sequence[Sample], at_least: Mapping[str, int] | None = None) -> CompactBatch:
    """Pad length, depth and template count to the largest among `samples`, or to `at_least`."""
    tensors = [{name: torch.from_numpy(a) for name, a in s.arrays.items()} for s in samples]
    return CompactBatch(
        names=tuple(sample.name for sample in samples),
        tensors=pad_and_stack(tensors, COMPACT_SCHEMA, at_least),
        weights=torch.ones(len(samples), dtype=torch.float32),
        notices=tuple(notice for sample in samples for notice in sample.notices),
    )
