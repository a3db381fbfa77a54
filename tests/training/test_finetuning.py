"""Starting from weights, freezing, LoRA, and what the exported weights predict."""

from functools import partial

import pytest
import safetensors.torch
import torch

from openfold.cli.main import run_command
from openfold.data.expand import expand
from openfold.data.loading.chain_set import ChainSet
from openfold.data.loading.loaders import validation_loader
from openfold.data.sources import DataSource
from openfold.metrics.summary import structure_metrics
from openfold.resources import EXAMPLE_MAX_TEMPLATE_DATE
from openfold.weights.loading import load_model, read_weights
from openfold.weights.saving import save_weights
from tests.training.jobs import VALIDATION, Run, learned_state, positionals, train, train_with

pytestmark = pytest.mark.slow

ONE_PASS = {"data.common.max_recycling_iters": 0}


@torch.no_grad()
def lddt_of(weights):
    """The held-out chain's lDDT-Cα from a weight file, with no trainer involved."""
    model = load_model(weights, ONE_PASS)
    templates = positionals(None)[2], EXAMPLE_MAX_TEMPLATE_DATE
    chains = ChainSet(DataSource("validation", *VALIDATION[1::2], *templates), model.config)
    batch = expand(next(iter(validation_loader(chains, model.config))), model.config)
    truth = batch["all_atom_positions"], batch["all_atom_mask"]
    return structure_metrics(model(batch)["final_atom_positions"], *truth, False)["lddt_ca"].item()


def test_a_fine_tune_at_rate_0_validates_exactly_as_loaded(tmp_path, from_start, start_weights):
    flags = [*from_start, *VALIDATION, "--num_sanity_val_steps", -1, "--max_steps", 2]
    run = train(tmp_path / "run", *flags, "--learning_rate", 0, settings=ONE_PASS)
    for name in ("val/lddt_ca", "val/loss"):
        before, after = run.column(name)
        assert before == after
    assert run.column("val/lddt_ca")[0] == pytest.approx(lddt_of(start_weights), abs=1e-5)
    exported = safetensors.torch.load_file(run.folder / "weights.safetensors")
    torch.testing.assert_close(exported, safetensors.torch.load_file(start_weights), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["single", "ddp", "zero2"])
def test_lora_lowers_the_loss_and_leaves_the_base_weights(
    strategy, tmp_path, from_start, start_weights
):
    flags = ["--lora_rank", 2, *VALIDATION, "--num_sanity_val_steps", -1, "--learning_rate", 0.02]
    run = partial(train_with, strategy, tmp_path / "run", settings=ONE_PASS | {"ema.decay": 0.5})
    run(*from_start, *flags, "--max_steps", 3).wait()
    job = run("--resume_from_ckpt", "auto", *flags, "--max_steps", 8).wait()

    losses = job.column("val/loss")
    assert losses[-1] < 0.97 * losses[0]
    trained = learned_state(job.checkpoint())["weights"]
    base = {
        n.replace(".parametrizations.weight.original", ".weight"): t for n, t in trained.items()
    }
    loaded = safetensors.torch.load_file(start_weights)
    assert all(torch.equal(base[name], tensor) for name, tensor in loaded.items())
    exported = job.folder / "weights.safetensors"
    assert safetensors.torch.load_file(exported).keys() == loaded.keys()
    assert lddt_of(exported) == pytest.approx(job.column("val/lddt_ca")[-1], abs=1e-4)


@pytest.mark.parametrize("strategy", ["ddp", "zero2_offload"])
def test_frozen_parts_stay_and_the_export_reproduces_validation(
    strategy, tmp_path, from_start, start_weights
):
    flags = [*from_start, *VALIDATION, "--freeze", "evoformer", "--max_steps", 2]
    flags += ["--learning_rate", 0.05, "--num_sanity_val_steps", -1]
    job = train_with(strategy, tmp_path / "run", *flags, settings=ONE_PASS).wait()
    trained = learned_state(job.checkpoint())["weights"]
    loaded = safetensors.torch.load_file(start_weights)
    moved = {name.split(".")[0] for name in loaded if not torch.equal(loaded[name], trained[name])}
    assert "evoformer" not in moved
    assert {"input_embedder", "structure_module"} <= moved
    before, after = job.column("val/lddt_ca")
    assert abs(after - before) > 1e-4
    assert lddt_of(job.folder / "weights.safetensors") == pytest.approx(after, abs=1e-5)


def test_deepminds_layout_needs_no_preset(tmp_path, start_weights):
    weights = read_weights(start_weights)
    save_weights(weights.state_dict, weights.config, tmp_path / "params.npz")
    flags = ["--resume_from_jax_params", tmp_path / "params.npz", "--max_steps", 1]
    flags += ["--learning_rate", 0, "--set", "data.train.crop_size=8"]
    assert run_command("train", [str(w) for w in (*positionals(tmp_path / "run"), *flags)]) == 0
    state = learned_state(Run(tmp_path / "run").checkpoint())
    torch.testing.assert_close(state["ema"], weights.state_dict, rtol=0, atol=0)
