"""What tests share: real data, outside programs and a very small network."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

from openfold.config import model_config
from openfold.settings.overrides import apply_overrides

REPOSITORY = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ.get("OPENFOLD_TEST_DATA", REPOSITORY.parent / "shared"))

MICRO_OVERRIDES = {
    "globals.c_m": 16,
    "globals.c_z": 8,
    "globals.c_s": 16,
    "globals.c_t": 8,
    "globals.c_e": 8,
    "model.evoformer_stack.no_blocks": 1,
    "model.evoformer_stack.c_hidden_msa_att": 8,
    "model.evoformer_stack.c_hidden_opm": 4,
    "model.evoformer_stack.c_hidden_mul": 8,
    "model.evoformer_stack.c_hidden_pair_att": 8,
    "model.evoformer_stack.no_heads_msa": 2,
    "model.structure_module.no_blocks": 2,
    "model.structure_module.c_ipa": 4,
    "model.structure_module.no_heads_ipa": 2,
    "model.structure_module.c_resnet": 8,
    "model.heads.lddt.c_hidden": 8,
    # As in the full network, where `tiny` differs.
    "model.evoformer_stack.msa_dropout": 0.15,
    "model.evoformer_stack.pair_dropout": 0.25,
    "model.structure_module.dropout_rate": 0.1,
    "data.supervised.clamp_prob": 0.9,
    "optimizer.learning_rate": 2e-3,
    "optimizer.beta2": 0.999,
    "optimizer.eps": 1e-5,
    "data.train.crop_size": 24,
    "data.common.max_msa_rows": 64,
    **{f"data.{mode}.max_msa_clusters": 6 for mode in ("train", "eval", "predict")},
    **{f"data.{mode}.max_extra_msa": 8 for mode in ("train", "eval", "predict")},
}


def skip_for_lack_of(what):
    """Skip the test, or fail it where everything is meant to be installed."""
    if os.environ.get("OPENFOLD_TEST_STRICT"):
        pytest.fail(f"{what}, and OPENFOLD_TEST_STRICT is set")
    pytest.skip(what, allow_module_level=True)


def shared_path(relative=""):
    path = SHARED / relative
    if not path.exists():
        skip_for_lack_of(f"no test data at {path} (set OPENFOLD_TEST_DATA)")
    return path


def require_program(*names):
    """Return the path of the first of these programs that is installed."""
    for name in names:
        if path := shutil.which(name):
            return path
    return skip_for_lack_of(f"{names[0]} is not installed")


def require_module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return skip_for_lack_of(f"{name} cannot be imported ({error})")


def micro_config(multimer=False, train=True, overrides=None):
    config = model_config("tiny_multimer" if multimer else "tiny", train=train)
    return apply_overrides(config, MICRO_OVERRIDES | (overrides or {}))


def randomize_(model, seed=0):
    """Give every parameter a non-zero value: the zero-initialised layers hide errors."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(0.7 * noise / parameter.shape[-1] ** 0.5)
            else:
                parameter.copy_(0.1 * noise + ("layer_norm" in name and name.endswith("weight")))
    return model
