"""DeepSpeed checkpoint directories, read without DeepSpeed, which would unpickle them in full."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from openfold.errors import InputError
from openfold.weights.names import StateDict
from openfold.weights.pickles import read_checkpoint


def _rank(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)]


def model_states_path(directory: Path) -> Path:
    """The first rank's file in a checkpoint directory, or in the folder that `latest` names."""
    latest = directory / "latest"
    folder = directory / (latest.read_text().strip() if latest.is_file() else "checkpoint")
    found = [*folder.glob("*_model_states.pt")] or [*directory.glob("*_model_states.pt")]
    if not found:
        raise InputError(
            f"{directory} is a folder, but holds neither weights.safetensors nor a DeepSpeed "
            "checkpoint (*_model_states.pt). Name the weight file itself"
        )
    return min(found, key=_rank)


def _take(flats: list[Tensor], shapes: dict[str, torch.Size]) -> StateDict:
    """Every tensor has an equal slice in each of `flats`, the last ones padded."""
    state, start = {}, 0
    for name, shape in shapes.items():
        count = math.prod(shape)
        end = start + math.ceil(count / len(flats))
        state[name] = torch.cat([flat[start:end] for flat in flats])[:count].view(shape)
        start = end
    return state


def master_weights(path: Path, checkpoint: dict[str, Any], trust_pickle: bool) -> StateDict:
    """The fp32 weights in the optimizer shards beside `path`; its own may be rounded to bf16."""
    state = dict(checkpoint["module"] or {})
    paths = sorted(path.parent.glob("*zero_pp_rank_*_optim_states.pt"), key=_rank)
    if not paths:
        return state
    shards = [read_checkpoint(shard, trust_pickle)["optimizer_state_dict"] for shard in paths]
    ranks = int(torch.as_tensor(shards[0]["partition_count"]).max())
    if len(shards) != ranks:
        raise InputError(f"{path.parent} holds {len(shards)} of its {ranks} optimizer shards")
    groups = checkpoint["param_shapes"]
    groups = [groups] if isinstance(groups, dict) else groups
    if "fp32_flat_groups" in shards[0]:  # Stage 3 splits each tensor over the ranks,
        shapes = {name: shape for group in groups for name, shape in group.items()}
        return state | _take([torch.cat(shard["fp32_flat_groups"]) for shard in shards], shapes)
    for number, shapes in enumerate(groups):  # stages 1 and 2 each group as a whole.
        parts = [shard["single_partition_of_fp32_groups"][number] for shard in shards]
        state |= _take([torch.cat(parts)], shapes)
    return state
