"""Freezing parts of the network, and LoRA (Hu et al. 2021) with a merged export."""

import fnmatch
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.nn.utils import parametrize

from openfold.errors import InputError
from openfold.weights.names import StateDict

_BASE = ".parametrizations.weight.original"
_ADAPTER = ".parametrizations.weight.0."


def _adapted(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    # A weight stays fp32, so that what is trained is exactly what is exported.
    with torch.autocast(weight.device.type, enabled=False):
        return torch.addmm(weight, up, down, alpha=scale)


class LowRankUpdate(nn.Module):
    """Turns a weight W into W + scale * up @ down. `up` starts at zero, so nothing changes yet.

    It is a parametrization, not a wrapper, because fused layers read `.weight` directly.
    """

    def __init__(self, weight: Tensor, rank: int, scale: float, seed: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        # A generator of its own gives every rank the same start and leaves dropout's alone.
        noise = torch.randn(rank, inputs, generator=torch.Generator().manual_seed(seed))
        self.lora_down = nn.Parameter((noise / math.sqrt(inputs)).to(weight.device))
        self.lora_up = nn.Parameter(weight.new_zeros(outputs, rank))
        self.scale = scale

    def forward(self, weight: Tensor) -> Tensor:
        return _adapted(weight, self.lora_down, self.lora_up, self.scale)


def _scale(finetune: ConfigDict) -> float:
    return 1.0 if finetune.lora_alpha is None else finetune.lora_alpha / finetune.lora_rank


def select_parameters(names: Sequence[str], patterns: Iterable[str], setting: str) -> set[str]:
    """The names that a pattern matches, itself or as one of their parent modules."""
    selected = set()
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}.*")
        if not matches:
            parts = ", ".join(dict.fromkeys(name.split(".")[0] for name in names))
            raise InputError(
                f"{setting}: {pattern!r} matches no parameter. Give a module or a wildcard "
                f"pattern, such as 'evoformer.blocks.0' or '*.tri_att_*'. The parts are {parts}"
            )
        selected.update(matches)
    return selected


def prepare_finetuning_(model: nn.Module, finetune: ConfigDict) -> None:
    """Freeze parameters and add LoRA adapters as `config.finetune` says. Load weights first."""
    parameters = dict(model.named_parameters())
    names = list(parameters)
    frozen = select_parameters(names, finetune.freeze, "finetune.freeze (--freeze)")
    for name in names if finetune.lora_rank else frozen:
        parameters[name].requires_grad_(False)
    if finetune.lora_rank:
        targets = select_parameters(names, finetune.lora_targets, "finetune.lora_targets") - frozen
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear) and f"{name}.weight" in targets:
                rank = min(finetune.lora_rank, *layer.weight.shape)
                seed = zlib.crc32(name.encode())
                update = LowRankUpdate(layer.weight, rank, _scale(finetune), seed)
                parametrize.register_parametrization(layer, "weight", update, unsafe=True)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(
            "nothing is left to train: check finetune.freeze (--freeze) and finetune.lora_targets"
        )


def merged_state_dict(state_dict: Mapping[str, Tensor], config: ConfigDict) -> StateDict:
    """A plain AlphaFold2 state dict, with any adapters added into their weights."""
    merged = {}
    for name, tensor in state_dict.items():
        if name.endswith(_BASE):
            layer = name.removesuffix(_BASE)
            down, up = (state_dict[f"{layer}{_ADAPTER}lora_{part}"] for part in ("down", "up"))
            merged[f"{layer}.weight"] = _adapted(
                tensor.detach(), down.detach(), up.detach(), _scale(config.finetune)
            )
        elif _ADAPTER not in name:
            merged[name] = tensor
    return merged


def unmerged_state_dict(merged: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> StateDict:
    """Plain weights under the names of `like`, whose adapters then add nothing."""
    return {
        name: torch.zeros_like(tensor)
        if _ADAPTER in name
        else merged[name.replace(_BASE, ".weight")]
        for name, tensor in like.items()
    }
