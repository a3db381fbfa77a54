"""An error ends a run with all that is sound saved."""

import multiprocessing
import os
import shutil
import signal
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import load_file

from openfold.cli.main import run_command
from openfold.data.loading.batches import TrainBatches
from openfold.errors import InputError
from openfold.resources import EXAMPLE_DIR
from openfold.training import train as train_plan
from openfold.training.checkpointing import Checkpointing
from openfold.training.optimizers.ema import WeightAverage
from openfold.training.optimizers.strategies import Strategy
from openfold.training.validation import Validator
from tests.training import faults
from tests.training.jobs import VALIDATION, Run, assert_identical, command, train, train_with
from tests.training.scripts import plan

pytestmark = pytest.mark.slow

AUTO = ("--resume_from_ckpt", "auto")


class At(pl.Callback):
    """Calls `action` in a hook, once so many steps are complete."""

    def __init__(self, hook, step, action):
        setattr(self, hook, lambda trainer, *_: trainer.global_step == step and action())


def fail():
    raise ZeroDivisionError("a fault")


def assert_weights_are_the_average(folder, checkpoint):
    found = load_file(folder / "weights.safetensors")
    torch.testing.assert_close(found, dict(checkpoint["ema"]["params"]), rtol=0, atol=0)


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    return train(tmp_path_factory.mktemp("two_steps") / "run", "--max_steps", 2).checkpoint()


@pytest.mark.parametrize("hook", ["on_after_backward", "on_train_batch_end"])
def test_a_fault_keeps_its_traceback_and_the_last_whole_step(hook, tmp_path, two_steps):
    with pytest.raises(ZeroDivisionError, match="a fault"):
        train_plan(plan(tmp_path, max_steps=9), callbacks=[At(hook, 2, fail)])
    assert_identical(Run(tmp_path).checkpoint(), two_steps)
    assert_weights_are_the_average(tmp_path, two_steps)
    assert not list(tmp_path.glob(".*"))


def test_half_an_update_is_not_saved(tmp_path, monkeypatch, two_steps):
    spoil = At("on_after_backward", 2, lambda: monkeypatch.delattr(WeightAverage, "update"))
    with pytest.raises(AttributeError, match="update"):
        train_plan(plan(tmp_path, max_steps=9, checkpoint_every_n_steps=2), callbacks=[spoil])
    assert_identical(Run(tmp_path).checkpoint(), two_steps)


def test_a_killed_data_worker_changes_nothing(tmp_path, two_steps):
    others, killed = set(multiprocessing.active_children()), []

    def kill_the_worker():
        killed.extend(set(multiprocessing.active_children()) - others)
        os.kill(killed[0].pid, signal.SIGKILL)

    settings = {"data.data_module.data_loaders.num_workers": 1}
    killer = At("on_train_start", 0, kill_the_worker)
    train_plan(plan(tmp_path, max_steps=2, settings=settings), callbacks=[killer])
    assert killed[0].exitcode == -signal.SIGKILL
    assert_identical(Run(tmp_path).checkpoint(), two_steps)


def test_workers_that_keep_dying_end_the_run_with_a_save(tmp_path, monkeypatch, two_steps, capsys):
    build = TrainBatches.__getitem__

    def deadly(batches, number):
        if number == 2 and multiprocessing.current_process().daemon:
            os.kill(os.getpid(), signal.SIGKILL)
        return build(batches, number)

    monkeypatch.setattr(TrainBatches, "__getitem__", deadly)
    settings = {"data.data_module.data_loaders.num_workers": 1}
    assert run_command("train", command(tmp_path, "--max_steps", 9, settings=settings)) == 1
    said = capsys.readouterr().err
    assert said.count("Another takes its place") == 5
    assert "Stopped at step 2 and saved" in said and "has died 6 times" in said
    assert_identical(Run(tmp_path).checkpoint(), two_steps)


def test_a_data_folder_that_goes_away_ends_the_run_with_a_save(
    tmp_path, monkeypatch, two_steps, capsys
):
    arguments = command(tmp_path / "run", "--max_steps", 9)
    arguments[1] = str(shutil.copytree(EXAMPLE_DIR / "alignments", tmp_path / "alignments"))
    faults.before_step(1, lambda _module: shutil.rmtree(arguments[1]), monkeypatch.setattr)
    assert run_command("train", arguments) == 1
    said = capsys.readouterr().err
    assert "Stopped at step 2 and saved" in said and f"{arguments[1]}, a folder of" in said
    assert_identical(Run(tmp_path / "run").checkpoint(), two_steps)


def test_a_validation_folder_that_goes_away_does_too(tmp_path, monkeypatch, two_steps, capsys):
    held_out = shutil.copytree(EXAMPLE_DIR / "val_mmcif", tmp_path / "held_out")
    flags = ["--val_data_dir", held_out, "--val_alignment_dir", EXAMPLE_DIR / "val_alignments"]
    faults.before_step(1, lambda _module: shutil.rmtree(held_out), monkeypatch.setattr)
    arguments = command(tmp_path / "run", *flags, "--max_steps", 9, "--val_check_interval", 2)
    assert run_command("train", arguments) == 1
    assert f"{held_out}, a folder of the validation set" in capsys.readouterr().err
    assert_identical(Run(tmp_path / "run").checkpoint(), two_steps)


def test_a_rank_without_data_stops_all_ranks_for_a_whole_save(tmp_path):
    """Under ZeRO a checkpoint takes every rank."""
    prepare = partial(faults.no_data_from, 3, 1)
    job = train_with("zero2", tmp_path / "run", "--max_steps", 9, prepare=prepare).wait(1, 1)
    assert "Stopped at step 2 and saved" in job.output and "Traceback" not in job.output
    assert job.checkpoint()["progress"]["updates"] == 2


@pytest.mark.parametrize(
    ("strategy", "where", "victim"),
    [
        ("ddp", (Strategy, "backward", 3), 1),
        ("ddp", (Strategy, "step", 3), 0),
        ("ddp", (Checkpointing, "save_at_exit", 1), 1),
        ("zero2", (Validator, "score", 1), 0),
    ],
)
def test_a_fault_of_one_rank_ends_all_with_a_checkpoint(strategy, where, victim, tmp_path):
    """A rank that fails in its update has nothing sound, but the other has finished that step."""
    method = where[1]
    flags = {"score": [*VALIDATION, "--val_check_interval", 2], "save_at_exit": ["--max_steps", 2]}
    prepare = partial(faults.fault_in, *where, victim)
    job = train_with(strategy, tmp_path / "run", *flags.get(method, []), prepare=prepare).wait(1, 1)
    assert job.output.count("ZeroDivisionError: a fault") == 1
    assert job.checkpoint()["progress"]["updates"] == (3 if method == "step" else 2)
    assert_weights_are_the_average(job.folder, job.checkpoint())


def test_every_rank_hears_that_the_last_checkpoint_has_no_room(tmp_path):
    prepare = partial(faults.disk_fills_at, 1)
    job = train_with("ddp", tmp_path / "run", "--max_steps", 1, prepare=prepare).wait(1, 1)
    for name in ("checkpoints/last.ckpt", "weights.safetensors"):
        assert job.output.count(f"Cannot write {job.folder / name}: File too large") == 2


def test_the_rank_that_outlives_the_first_saves(tmp_path):
    prepare = partial(faults.signal_at, 3, signal.SIGKILL, {0})
    job = train_with("ddp", tmp_path / "run", prepare=prepare).wait(-signal.SIGKILL, 1)
    assert job.checkpoint()["global_step"] == 2
    assert_weights_are_the_average(job.folder, job.checkpoint())


def test_under_zero_a_lost_rank_leaves_the_weights(tmp_path):
    prepare = partial(faults.signal_at, 2, signal.SIGKILL, {1})
    job = train_with("zero2", tmp_path / "run", prepare=prepare).wait(1, -signal.SIGKILL)
    assert "Only the averaged weights of step 1 are saved" in job.output
    assert load_file(job.folder / "rescued.safetensors")
    train(job.folder, "--max_steps", 0, *AUTO)


def test_the_weights_are_written_where_the_checkpoint_has_no_room(tmp_path, two_steps, capsys):
    folder = tmp_path / "my run"
    weights, last = folder / "weights.safetensors", folder / "checkpoints/last.ckpt"
    size = os.path.getsize(train(tmp_path / "sized", "--max_steps", 0).folder / weights.name)
    with faults.files_up_to(size + 1000):
        assert run_command("train", command(folder, "--max_steps", 2)) == 1
    said = capsys.readouterr().err
    assert f"Cannot write {last}: File too large. The averaged weights of step 2 are saved" in said
    assert_weights_are_the_average(folder, two_steps)

    assert run_command("train", command(folder, *AUTO)) == 1  # it would replace them
    assert f"--init_weights '{weights}'" in capsys.readouterr().err


def test_weights_that_cannot_be_written_are_named_and_written_by_a_resume(tmp_path, two_steps):
    weights = tmp_path / "weights.safetensors"
    obstacles = [At("on_train_end", 2, (tmp_path / n).mkdir) for n in (weights.name, "report.html")]
    with pytest.raises(InputError, match=f"Cannot write {weights}: .* Step 2 is saved"):
        train_plan(plan(tmp_path, max_steps=2), callbacks=obstacles)
    weights.rmdir()
    train(tmp_path, "--max_steps", 2, *AUTO)  # the report is not worth a failure
    assert_weights_are_the_average(tmp_path, two_steps)


def test_the_weights_are_written_where_the_state_cannot_be_gathered(tmp_path, two_steps):
    guest = pl.Callback()
    guest.state_dict = fail
    with pytest.raises(ZeroDivisionError):
        train_plan(plan(tmp_path, max_steps=2), callbacks=[guest])
    assert_weights_are_the_average(tmp_path, two_steps)
