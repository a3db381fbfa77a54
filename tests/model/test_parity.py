"""The full 48-block networks against AlphaFold2's own numbers."""

import json
from dataclasses import replace

import pytest
import torch

from openfold.config import model_config
from openfold.features import select_pass
from openfold.losses.total import AlphaFoldLoss
from openfold.model.model import AlphaFold
from openfold.ops.policy import set_policy
from openfold.weights.deepmind import import_jax_weights_
from tests.reference import PRESETS, assert_matches_reference, reference_arrays, reference_batch
from tests.support import shared_path


def shapes_of(preset):
    with torch.device("meta"):
        return {k: list(v.shape) for k, v in AlphaFold(model_config(preset)).state_dict().items()}


@pytest.mark.parametrize("preset", ["finetuning_ptm", "model_1_multimer_v3"])
def test_state_dict_has_the_listed_keys_and_shapes(preset):
    listed = shared_path(f"reference/openfold_state_dict_{preset}.json")
    assert shapes_of(preset) == json.loads(listed.read_text())


def test_parameter_count():
    shapes = shapes_of("initial_training").values()
    assert sum(torch.Size(shape).numel() for shape in shapes) == 93_229_082


@pytest.fixture
def run(reference_weights):
    def run(case, **policy):
        preset = PRESETS[case]
        with torch.device("meta"):
            model = AlphaFold(model_config(preset)).eval()
        import_jax_weights_(model.to_empty(device="cpu"), reference_weights(preset), version=preset)
        set_policy(model, replace(model.policy, **policy))
        with torch.no_grad():
            return model(reference_batch(case))

    return run


def losses_of(out):
    """Our terms with the weights of the stored total, and the stored terms under our names."""
    config = model_config("finetuning_ptm")
    batch = select_pass(reference_batch("monomer"), -1)
    _, ours = AlphaFoldLoss(config.loss)(out, batch, _return_breakdown=True)
    stored = {k[5:]: v.item() for k, v in reference_arrays("monomer").items() if k[:5] == "loss/"}
    return {name: value.item() for name, value in ours.items()}, {
        "fape": 0.5 * (stored["backbone_fape_clamped"] + stored["sidechain_fape"]),
        "supervised_chi": 0.5 * stored["chi"] + 0.01 * stored["angle_norm"],
        "violation": sum(v for name, v in stored.items() if name.startswith("violation_")),
        "distogram": stored["distogram"],
        "masked_msa": stored["masked_msa"],
        "plddt_loss": stored["plddt"],
        "tm": stored["pae"],
        "experimentally_resolved": stored["experimentally_resolved"],
        "unscaled_loss": stored["total"],
    }


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "portable"])
@pytest.mark.parametrize("case", PRESETS)
def test_outputs_and_losses_match_alphafold(run, case, backend):
    out = run(case, backend=backend)
    assert_matches_reference(out, case)
    if case == "monomer":
        ours, stored = losses_of(out)
        assert {name: ours[name] for name in stored} == pytest.approx(stored, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "16"])
def test_total_loss_in_16_bits_is_within_2_percent(run, precision):
    ours, stored = losses_of(run("monomer", precision=precision))
    assert ours["unscaled_loss"] == pytest.approx(stored["unscaled_loss"], rel=0.02)
    assert ours["unscaled_loss"] != pytest.approx(stored["unscaled_loss"], abs=1e-5)
