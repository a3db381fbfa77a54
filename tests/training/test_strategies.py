"""Every strategy makes the update of a plain PyTorch loop."""

import json
import re
from functools import partial

import pytest
import torch

from openfold.model.evoformer import EvoformerStack
from tests.support import REPOSITORY, shared_path
from tests.training import faults
from tests.training.jobs import ZERO, Job, command, learned_state, train, train_with
from tests.training.plain_loop import assert_matches, plain_training

pytestmark = pytest.mark.slow

STRATEGIES = ["single", "accumulate", "ddp", *ZERO]
SEED = 0
EXACT = {"globals.dropout": False, "data.train.subsample_templates": False}
UNCLIPPED = EXACT | {"optimizer.clip_norm": None}
NANS = {2: "forward", 4: "backward"}


@pytest.fixture(scope="module")
def unclipped(start_weights):
    return plain_training(start_weights, UNCLIPPED, steps=2, seed=SEED)


@pytest.fixture(scope="module")
def without_two_updates(start_weights):
    return plain_training(start_weights, EXACT, steps=5, seed=SEED, leave_out=NANS)


def test_the_compared_steps_are_hard_ones(unclipped, without_two_updates):
    templates = [(b["template_mask"].sum(-1) > 0).tolist() for b in unclipped["batches"]]
    assert any(first != second for first, second in templates), "one rank alone has templates"
    assert max(batch["msa_feat"].shape[-1] for batch in unclipped["batches"]) > 1, "recycling"
    assert min(without_two_updates["log"]["train/grad_norm"]) > 0.1, "clipping is active"
    unreached = unclipped["state"]["exp_avg"]["aux_heads.experimentally_resolved.linear.weight"]
    assert not unreached.any(), "a head has weight 0"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_unclipped_gradients_and_updates_agree(strategy, tmp_path, from_start, unclipped):
    """Adam's first moment is linear in the gradients, so it shows a wrong scale."""
    flags = [*from_start, "--max_steps", 2, "--seed", SEED]
    assert_matches(
        train_with(strategy, tmp_path / "run", *flags, settings=UNCLIPPED).wait(), unclipped
    )


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero2_offload"])
def test_ranks_accumulate_too(strategy, tmp_path, from_start, start_weights):
    flags = [*from_start, "--max_steps", 2, "--accumulate_grad_batches", 2]
    job = train_with(strategy, tmp_path / "run", *flags, settings=UNCLIPPED)
    assert_matches(
        job.wait(), plain_training(start_weights, UNCLIPPED, steps=2, seed=0, batch_size=4)
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_nan_on_one_rank_leaves_out_that_update(
    strategy, tmp_path, from_start, without_two_updates
):
    victim = 0 if strategy in ("single", "accumulate") else 1
    prepare = [
        partial(faults.nan_in_steps, NANS, victim),
        partial(faults.count_forward_passes, tmp_path),
    ]
    flags = [*from_start, "--max_steps", 5, "--seed", SEED]
    job = train_with(
        strategy,
        tmp_path / "run",
        *flags,
        settings=EXACT,
        prepare=partial(faults.together, prepare),
    ).wait()

    assert_matches(job, without_two_updates)
    assert job.column("train/skipped_steps") == [0, 1, 1, 2, 2]
    rates = [round(rate / 2e-3 * 3) for rate in job.column("train/learning_rate")]
    assert rates == [1, 2, 2, 3, 3]
    passes = {len(path.read_text()) for path in tmp_path.glob("passes.*")}
    assert passes == {10 if strategy == "accumulate" else 5}
    named = rf"Step 2 is skipped: .* for \w{{4}}_\w on rank {victim} \(loss nan, from distogram\)"
    assert re.search(named, job.output)
    assert re.search(r"Step 4 is skipped: the gradient is not finite for \w{4}_\w", job.output)
    assert list((job.folder / "nonfinite/step_00000002").glob(f"rank{victim}_*.safetensors"))


def test_accumulating_four_over_eight_samples_makes_two_updates(tmp_path):
    run = train(tmp_path / "run", "--train_epoch_len", 8, "--accumulate_grad_batches", 4)
    assert run.checkpoint()["progress"]["updates"] == 2
    assert run.column("epoch/loss") == pytest.approx([sum(run.column("train/loss")) / 2])


def measure_saved_activations(path, rank):
    original = EvoformerStack.forward

    def forward(stack, *inputs, **named):
        weights = {p.untyped_storage().data_ptr() for p in stack.parameters()}
        saved = {}

        def pack(tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                saved[storage.data_ptr()] = storage.nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = original(stack, *inputs, **named)
        if saved and rank == 0:
            path.write_text(str(sum(saved.values())))
        return result

    EvoformerStack.forward = forward


@pytest.mark.parametrize("strategy", ["single", "ddp", "zero1", "zero2_offload"])
def test_activations_really_are_16_bit(strategy, tmp_path, from_start):
    saved, norms = {}, {}
    for precision, dtype in {"32": "float32", "bf16-mixed": "bfloat16", "16": "float16"}.items():
        path = tmp_path / f"bytes{precision}"
        job = train_with(
            strategy,
            tmp_path / precision,
            *(*from_start, "--max_steps", 1),
            precision=precision,
            settings=EXACT | {"loss_scaler.initial_scale": 64},
            prepare=partial(measure_saved_activations, path),
        ).wait()
        assert f"parameters float32, activations {dtype}, gradients float32." in job.output
        tensors = [t for part in learned_state(job.checkpoint()).values() for t in part.values()]
        assert {tensor.dtype for tensor in tensors} == {torch.float32}
        saved[dtype], norms[dtype] = int(path.read_text()), job.column("train/grad_norm")
    for dtype in ("bfloat16", "float16"):
        assert saved[dtype] <= 0.6 * saved["float32"]
        assert norms[dtype] == pytest.approx(norms["float32"], rel=0.2)  # so the scale is undone


@pytest.mark.parametrize("strategy", ["single", "ddp", "zero2"])
def test_fp16_finds_its_loss_scale(strategy, tmp_path, from_start):
    """A scale of 2**32 overflows. It halves, after one forgiven overflow, down to the minimum."""
    settings = {
        "loss_scaler.initial_scale": 2.0**32,
        "loss_scaler.min_loss_scale": 2.0**30,
        "guard.max_consecutive_skips": 2,
    }
    flags = [*from_start, "--max_steps", 9]
    job = train_with(strategy, tmp_path / "run", *flags, precision="16", settings=settings)
    job.wait(*[1] * len(job.processes))
    assert job.column("train/loss_scale") == [2.0**32, 2.0**32, 2.0**31, 2.0**30, 2.0**30]
    assert "after 2 non-finite steps in a row" in job.output
    state = learned_state(job.checkpoint())
    assert all(tensor.isfinite().all() for tensor in state["weights"].values())
    assert not any(tensor.any() for tensor in state["exp_avg"].values())


@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_the_shipped_deepspeed_config_trains_in_every_precision(precision, tmp_path):
    flags = ["--deepspeed_config_path", REPOSITORY / "deepspeed_config.json", "--max_steps", 2]
    settings = {"loss_scaler.initial_scale": 64}
    job = Job(command(tmp_path / "run", *flags, precision=precision, settings=settings)).wait()
    assert "DeepSpeed ZeRO-2, 2 cpu rank(s)" in job.output
    assert job.checkpoint()["progress"]["updates"] == 2


def test_a_legacy_bf16_offload_config_trains(tmp_path):
    flags = ["--deepspeed_config_path", shared_path("deepspeed/legacy_bf16_offload.json")]
    left_to_the_file = {"precision": None, "unset": ["optimizer.learning_rate"]}
    job = Job(command(tmp_path / "run", *flags, "--max_steps", 3, **left_to_the_file)).wait()
    assert "ZeRO-2 with optimizer offload" in job.output
    assert "activations bfloat16" in job.output
    assert job.column("train/learning_rate") == pytest.approx([5e-4 / 3, 1e-3 / 3, 5e-4])
    assert job.checkpoint()["progress"]["updates"] == 3


def test_an_fp16_config_with_a_global_batch_trains(tmp_path):
    flags = ["--deepspeed_config_path", shared_path("deepspeed/fp16_buckets.json")]
    flags += ["--batch_size", 8, "--max_steps", 2]
    settings = {"loss_scaler.initial_scale": 64, "data.train.crop_size": 8}
    job = Job(command(tmp_path / "run", *flags, precision=None, settings=settings)).wait()
    assert "activations float16" in job.output
    assert "accumulation 2 = 32 samples a step" in job.output
    assert job.checkpoint()["progress"]["updates"] == 2
    assert job.config()["optimizer"]["clip_norm"] == 1.0


def test_deepspeed_runs_on_a_single_rank(tmp_path, from_start, unclipped):
    config = tmp_path / "zero.json"
    config.write_text(json.dumps({"zero_optimization": {"stage": 2}, "train_batch_size": 2}))
    flags = [*from_start, "--deepspeed_config_path", config, "--max_steps", 2, "--seed", SEED]
    arguments = command(tmp_path / "run", *flags, "--launcher", "local", settings=UNCLIPPED)
    assert_matches(Job(arguments, ranks=1).wait(), unclipped)


def test_multimer_trains_on_two_zero2_ranks_in_bf16(tmp_path):
    flags = ["--max_steps", 3]
    options = {"preset": "tiny_multimer", "precision": "bf16"}
    job = train_with("zero2", tmp_path / "run", *flags, **options).wait()
    assert job.checkpoint()["progress"]["updates"] == 3
    assert len(job.column("train/chain_center_of_mass")) == 3
    assert "activations bfloat16" in job.output
