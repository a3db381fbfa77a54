"""Writes a state dict the ways that other programs do."""

import re

import safetensors.torch
import torch
from ml_collections import ConfigDict

from openfold.config import model_config
from openfold.model.model import AlphaFold
from tests.support import micro_config, randomize_


def micro_model(multimer=False, overrides=None, seed=0):
    return randomize_(AlphaFold(micro_config(multimer, False, overrides)), seed).eval()


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def v1_names(state):
    def rename(name):
        name = name.removeprefix("template_embedder.")
        name = name.replace("template_single_embedder", "template_angle_embedder")
        name = name.replace("_points.linear.", "_points.").replace(".pair_stack.", ".core.")
        return re.sub(r"\.(msa_transition|outer_product_mean)\.", r".core.\1.", name)

    return {rename(name): tensor for name, tensor in state.items()}


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def _blank(state):
    """Weights that must not be the ones loaded; they take no room on disk."""
    return {name: torch.zeros(()).expand(tensor.shape) for name, tensor in state.items()}


def lightning_checkpoint(state, config=None):
    """As upstream's trainer saves it, with the ConfigDict among its hyper-parameters."""
    return {
        "epoch": 3,
        "global_step": 1000,
        "state_dict": prefixed("model.", _blank(state)),
        "ema": {"params": state, "decay": 0.999},
        "optimizer_states": [{"state": {}, "param_groups": [{"lr": 1e-3}]}],
        "hyper_parameters": {"config": ConfigDict(config or model_config("finetuning_ptm"))},
    }


def _deepspeed_folder(state, path):
    (path / "checkpoint").mkdir(parents=True)
    (path / "latest").write_text("checkpoint")
    content = {
        "module": prefixed("module.model.", _blank(state)),
        "ema": {"params": state, "decay": 0.999},
        "global_step": 1000,
        "param_shapes": [{name: tensor.shape for name, tensor in state.items()}],
        "sparse_tensor_module_names": set(),
    }
    torch.save(content, path / "checkpoint" / "mp_rank_00_model_states.pt")


LAYOUTS = {
    "released_v1": lambda state, path: torch.save(v1_names(state), path),
    "v2": torch.save,
    "model_prefix": lambda state, path: torch.save(prefixed("model.", state), path),
    "module_prefix_v1": lambda state, path: torch.save(
        {"state_dict": prefixed("module.model.", v1_names(state))}, path
    ),
    "lightning": lambda state, path: torch.save(lightning_checkpoint(state), path),
    "lightning_v1": lambda state, path: torch.save(lightning_checkpoint(v1_names(state)), path),
    "deepspeed": _deepspeed_folder,
    "plain_safetensors": safetensors.torch.save_file,
    "before_torch_1_6": lambda state, path: torch.save(
        state, path, _use_new_zipfile_serialization=False
    ),
}
