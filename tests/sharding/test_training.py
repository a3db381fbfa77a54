"""`train --sample_shards`, on real ranks."""

import os
import signal
from functools import partial

import pytest
import torch

from openfold.cli.main import run_command
from openfold.data.loading.batches import ValidationBatches
from openfold.errors import InputError
from openfold.features import RES, pad_and_stack
from openfold.model.model import AlphaFold
from openfold.ops.wrapped import local
from openfold.training import module as training_module
from openfold.weights.saving import save_weights
from tests.support import micro_config, randomize_
from tests.training import faults
from tests.training.jobs import (
    SETTINGS,
    VALIDATION,
    Job,
    command,
    learned_state,
    relative_error,
    strategy_flags,
    train,
)

pytestmark = pytest.mark.slow

TWO = ["--sample_shards", 2]
FEW_PASSES = {"data.common.max_recycling_iters": 0}


def start_from(folder, multimer=False):
    config = micro_config(multimer, overrides=SETTINGS)
    path = folder / "start.safetensors"
    save_weights(randomize_(AlphaFold(config)).state_dict(), config, path)
    return ["--init_weights", path]


def pad_to_61(rank, patch=setattr):
    expand = training_module.expand

    def padded(*arguments):
        sample = {name: x[0] for name, x in expand(*arguments).items()}
        return pad_and_stack([sample], at_least={RES: 61})

    patch(training_module, "expand", padded)


@pytest.mark.parametrize("multimer", [False, True])
def test_a_mesh_of_2_by_2_under_zero_2_gives_one_ranks_gradient(tmp_path, monkeypatch, multimer):
    flags = [*start_from(tmp_path, multimer), "--max_steps", 1, "--global_batch_size", 2]
    options = {
        "preset": "tiny_multimer" if multimer else "tiny",
        "settings": {"data.train.crop_size": 57, "optimizer.clip_norm": None},
    }
    mesh = [*flags, *TWO, *strategy_flags("zero2", tmp_path)]
    job = Job(command(tmp_path / "mesh", *mesh, **options), 4, pad_to_61)
    pad_to_61(0, monkeypatch.setattr)
    alone = train(tmp_path / "alone", *flags, **options)
    job.wait()
    assert "4 cpu rank(s) / 2 shards x batch 1 x accumulation 1 = 2 samples" in job.output
    assert "gathers" not in job.output
    for name in ("train/loss", "train/grad_norm"):
        assert job.column(name) == pytest.approx(alone.column(name), rel=1e-5)
    # After one step, Adam's first moment is the gradient times a constant.
    gradients = (run.checkpoint()["adam"]["exp_avg"] for run in (job, alone))
    assert relative_error(*gradients) < 1e-5


def test_a_run_goes_from_two_shards_to_one_and_back_and_validates_alike(tmp_path):
    flags = [*start_from(tmp_path), "--resume_from_ckpt", "auto"]
    settings = FEW_PASSES | {"optimizer.clip_per_sample": True}

    def arguments(steps):
        return [*flags, "--max_steps", steps, *VALIDATION * (steps == 3)]

    first = Job(command(tmp_path / "run", *arguments(1), *TWO, settings=settings))
    unbroken = train(tmp_path / "unbroken", *arguments(3), settings=settings)
    first.wait()
    train(tmp_path / "run", *arguments(2), settings=settings)
    last = Job(command(tmp_path / "run", *arguments(3), *TWO, settings=settings)).wait()
    assert "sample_shards: 1 -> 2" in last.output
    for name in ("train/loss", "train/sample_grad_norm"):
        assert last.column(name) == pytest.approx(unbroken.column(name), rel=1e-3)
    found, expected = (learned_state(run.checkpoint()) for run in (last, unbroken))
    assert relative_error(found["exp_avg"], expected["exp_avg"]) < 1e-3
    for name in ("val/loss", "val/lddt_ca", "val/chains"):
        assert last.column(name)[-1] == pytest.approx(unbroken.column(name)[-1], rel=1e-3)


def spoil_then_kill(rank):
    """Only the second shard is hit: its activations, then its gradient, then its process."""

    def arm(backward, module):
        def poison(_stack, _inputs, outputs):
            handle.remove()
            if backward:
                outputs[1].register_hook(lambda gradient: gradient * torch.nan)
            else:
                local(outputs[1]).detach()[0, 0, 0] = torch.nan

        handle = module.model.evoformer.register_forward_hook(poison)

    def die(module):
        module.model.evoformer.register_forward_hook(lambda *_: os.kill(os.getpid(), 9))

    if rank == 1:
        faults.before_step(2, partial(arm, False))
        faults.before_step(3, partial(arm, True))
        faults.before_step(5, die)


def test_a_nan_in_one_shard_skips_the_step_and_a_killed_shard_ends_the_job(tmp_path):
    flags = [*start_from(tmp_path), *TWO, "--max_steps", 9]
    job = Job(command(tmp_path / "run", *flags, settings=FEW_PASSES), 2, spoil_then_kill)
    job.wait(1, -signal.SIGKILL)
    assert job.column("train/skipped_steps") == [0, 1, 2, 2]
    assert "Step 2 is skipped: the loss is not finite" in job.output
    assert "Step 3 is skipped: the gradient is not finite" in job.output
    assert "no contact with" in job.output
    saved = job.checkpoint()
    assert (saved["global_step"], saved["progress"]["updates"]) == (4, 2)
    assert all(x.isfinite().all() for x in saved["state_dict"].values())


def no_validation_data(rank):
    def fail(*_):
        raise InputError("The validation set is gone.")

    ValidationBatches.__getitem__ = fail


def test_data_that_fail_on_the_first_shard_stop_both_with_a_checkpoint(tmp_path):
    flags = [*TWO, *VALIDATION, "--max_steps", 1]
    job = Job(command(tmp_path / "run", *flags, settings=FEW_PASSES), 2, no_validation_data)
    job.wait(1, 1)
    assert all("The validation set is gone." in log.read_text() for log in job.logs)
    assert job.checkpoint()["global_step"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--devices", 3], "--sample_shards 2 does not divide the 3 rank(s)"),
        (["--devices", 2, "--compile"], "globals.compile cannot go with --sample_shards 2"),
        (["--devices", 4, "--global_batch_size", 3], "not a multiple of 2 group(s) of 2 ranks"),
    ],
)
def test_what_cannot_be_sharded_is_refused_at_once(tmp_path, capsys, flags, message):
    assert run_command("train", command(tmp_path / "run", *TWO, *flags)) == 1
    assert message in capsys.readouterr().err
