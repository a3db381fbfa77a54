"""`Predictor.fold`: tensors, with gradients if they are wanted."""

import numpy as np
import pytest
import torch

from openfold.data.loading.chain_set import ChainSet
from openfold.data.loading.loaders import validation_loader
from openfold.inference import Predictor
from openfold.inference.fold import fold
from openfold.model.model import AlphaFold
from openfold.training import example_data
from openfold.weights.saving import save_weights
from tests.support import micro_config, randomize_

SEQUENCE = "MKVLAAGIWHE"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    settings = {"model.heads.tm.enabled": True, "data.common.max_recycling_iters": 0}
    settings["model.extra_msa.enabled"] = False  # with no rows, its random biases swamp the pairs
    config, path = micro_config(overrides=settings), tmp_path_factory.mktemp("w") / "w.safetensors"
    save_weights(randomize_(AlphaFold(config)).state_dict(), config, path)
    return path


def test_it_gives_what_the_files_hold_and_the_embeddings(weights, tmp_path, caplog):
    folded, expected = (
        Predictor(weights).fold(SEQUENCE),
        fold(SEQUENCE, weights, tmp_path / "a.pdb"),
    )
    assert "Back ends on cpu in float32: attention portable" in caplog.text
    np.testing.assert_array_equal(folded.positions, expected.protein.atom_positions)
    np.testing.assert_array_equal(folded.plddt, expected.plddt)
    np.testing.assert_array_equal(folded.pae, expected.pae)
    assert (folded.ptm, folded.iptm) == (expected.ptm, None)
    assert (folded.single.shape, folded.pair.shape) == ((11, 16), (11, 11, 8))
    assert not folded.positions.requires_grad
    folded.write(tmp_path / "b.pdb")
    assert (tmp_path / "a.pdb").read_text() == (tmp_path / "b.pdb").read_text()


@pytest.mark.parametrize("name", ["plddt", "pae", "ptm", "pair"])
def test_gradients_reach_the_features_and_agree_with_differences(weights, name):
    predictor = Predictor(weights)
    folded = predictor.fold(SEQUENCE, gradients=True)
    getattr(folded, name).mean().backward()
    assert predictor.model.input_embedder.linear_tf_m.weight.grad.any()
    gradient = folded.features["target_feat"].grad
    key = {"pae": "predicted_aligned_error", "ptm": "ptm_score"}.get(name, name)

    @torch.no_grad()
    def moved(step):
        target = folded.features["target_feat"] + step * gradient / gradient.norm()
        return predictor.model(dict(folded.features, target_feat=target))[key].mean().item()

    # The structure module stops the gradient of its rotations, on the way to pLDDT.
    tolerance = 0.5 if name == "plddt" else 0.05
    assert (moved(0.01) - moved(-0.01)) / 0.02 == pytest.approx(
        gradient.norm().item(), rel=tolerance
    )


def test_the_aligned_error_is_decoded_with_the_bins_of_its_loss(weights):
    usual, wide = (
        Predictor(weights, {"loss.tm.max_bin": edge}).fold(SEQUENCE) for edge in (31, 62)
    )
    torch.testing.assert_close(wide.pae, 2 * usual.pae)
    assert wide.ptm < usual.ptm


def test_uniform_recycling_acts_in_prediction(weights):
    def recycles(uniform):
        settings = {"data.common.max_recycling_iters": 2, "data.predict.uniform_recycling": uniform}
        predictor = Predictor(weights, settings)
        return {predictor.fold("MKV", seed=seed).prediction.recycles for seed in range(12)}

    assert (recycles(False), recycles(True)) == ({2}, {0, 1, 2})


def test_uniform_recycling_acts_in_validation_whatever_the_batch():
    def passes(batch_size):
        settings = {"data.common.max_recycling_iters": 3, "data.eval.uniform_recycling": True}
        loaders = {"batch_size": batch_size, "num_workers": 0}
        config = micro_config(overrides=settings | {"data.data_module.data_loaders": loaders})
        batches = validation_loader(ChainSet(example_data().train, config), config)
        return {name: batch.passes for batch in batches for name in batch.names}

    assert passes(1) == passes(2) and len(set(passes(1).values())) > 1
