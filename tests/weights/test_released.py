"""Full-size seeded weights in each released layout."""

import json
import shutil

import numpy as np
import pytest
import torch

from openfold.config import model_config
from openfold.settings.storage import config_differences
from openfold.weights import names
from openfold.weights.deepmind import read_npz
from openfold.weights.loading import load_model, read_weights
from openfold.weights.saving import save_weights
from tests.reference import assert_matches_reference, reference_batch
from tests.support import shared_path
from tests.weights.layouts import LAYOUTS, assert_same_state, v1_names


def listed(name):
    return json.loads(shared_path(f"reference/openfold_state_dict_{name}.json").read_text())


def shapes(state):
    return {name: list(tensor.shape) for name, tensor in state.items()}


@pytest.fixture(scope="module")
def monomer(reference_weights):
    return read_weights(reference_weights("model_1_ptm"))


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep every copy of 370 MB


def test_released_names_become_todays():
    old, new = listed("finetuning_ptm_v1"), listed("finetuning_ptm")
    assert {names.current_name(name): shape for name, shape in old.items()} == new
    assert [names.current_name(name) for name in new] == list(new)
    assert v1_names(new) == old


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys", "absent"),
    [
        ("model_1_ptm", "finetuning_ptm", ()),
        ("model_3", "finetuning_ptm", ("template_embedder.", "aux_heads.tm.")),
        ("model_1_multimer_v3", "model_1_multimer_v3", ()),
    ],
)
def test_npz_round_trip_is_bit_identical(name, keys, absent, reference_weights, scratch, caplog):
    unnamed = scratch / "unnamed"
    unnamed.symlink_to(reference_weights(name))
    weights = read_weights(unnamed)
    expected = {key: shape for key, shape in listed(keys).items() if not key.startswith(absent)}
    assert shapes(weights.state_dict) == expected
    assert config_differences(model_config(name), weights.config) == {}

    save_weights(weights.state_dict, weights.config, scratch / "out.npz")
    before, after = read_npz(unnamed), read_npz(scratch / "out.npz")
    assert before.keys() == after.keys()
    for key, array in before.items():
        assert after[key].dtype == array.dtype
        assert np.array_equal(after[key].view(np.uint32), array.view(np.uint32)), key
    assert caplog.text == ""


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*LAYOUTS, "ours"])
def test_every_layout_gives_what_the_npz_gives(layout, monomer, scratch):
    path = scratch / "weights.safetensors"  # The name must not decide how a file is read.
    if layout == "ours":
        save_weights(monomer.state_dict, monomer.config, path)
    else:
        LAYOUTS[layout](monomer.state_dict, path)
    weights = read_weights(path)
    assert_same_state(weights.state_dict, monomer.state_dict)
    assert config_differences(monomer.config, weights.config) == {}


@pytest.mark.slow
def test_a_released_checkpoint_gives_alphafolds_outputs(monomer, scratch):
    LAYOUTS["released_v1"](monomer.state_dict, scratch / "finetuning_ptm_1.pt")
    model = load_model(scratch / "finetuning_ptm_1.pt")
    assert model.config.preset == "finetuning_ptm"
    with torch.no_grad():
        assert_matches_reference(model(reference_batch("monomer")), "monomer")
