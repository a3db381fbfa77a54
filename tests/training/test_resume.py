"""Stopping and resuming changes nothing, and no checkpoint is ever lost."""

import os
import re
import shutil
import signal
from functools import partial

import pytest
import torch

from openfold.cli.main import run_command
from openfold.errors import InputError
from openfold.training.storage.checkpoints import read_checkpoint
from tests.training import faults
from tests.training.jobs import (
    VALIDATION,
    Job,
    Run,
    assert_identical,
    command,
    learned_state,
    positionals,
    relative_error,
    train,
    train_with,
    wait_until,
)

pytestmark = pytest.mark.slow

AUTO = ("--resume_from_ckpt", "auto")
SIX = ("--max_steps", 6, "--seed", 7)
WORKERS = "data.data_module.data_loaders.num_workers"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Six steps with dropout, in a process of its own like the runs that it is compared with."""
    return train_with("single", tmp_path_factory.mktemp("unbroken") / "run", *SIX).wait()


@pytest.fixture
def finished(unbroken, tmp_path):
    return Run(shutil.copytree(unbroken.folder, tmp_path / "run"))


def test_a_resumed_run_is_bit_identical_with_other_workers(tmp_path, unbroken):
    train_with("single", tmp_path / "run", *SIX, "--max_steps", 4).wait()
    resumed = train_with("single", tmp_path / "run", *SIX, *AUTO, settings={WORKERS: 2}).wait()
    assert_identical(resumed.checkpoint(), unbroken.checkpoint())
    for name in ("step", "train/loss", "train/learning_rate"):  # warm-up does not start again
        assert resumed.column(name) == unbroken.column(name)
    assert f"{WORKERS}: 0 -> 2" in resumed.output
    assert "max_steps: 4 -> 6" in resumed.output


@pytest.mark.parametrize(
    ("strategy", "number", "victims", "precision"),
    [
        ("ddp", signal.SIGTERM, {1}, "32"),
        ("zero1", signal.SIGUSR1, {0}, "bf16"),
        ("zero2_offload", signal.SIGTERM, {0, 1}, "16"),
    ],
)
def test_a_signal_saves_and_the_ranks_resume_exactly(
    strategy, number, victims, precision, tmp_path
):
    scaler = {"loss_scaler.initial_scale": 16, "loss_scaler.loss_scale_window": 3}
    run = partial(train_with, strategy, precision=precision, settings=scaler)
    flags = ("--max_steps", 4)
    whole = run(tmp_path / "whole", *flags).wait()

    prepare = partial(faults.signal_at, 2, number, victims)
    stopped = run(tmp_path / "run", *flags, prepare=prepare).wait(128 + number, 128 + number)
    assert stopped.checkpoint()["global_step"] == 2
    assert "Traceback" not in stopped.output
    assert (stopped.folder / "weights.safetensors").exists()

    resumed = run(tmp_path / "run", *flags, *AUTO).wait()
    assert_identical(resumed.checkpoint(), whole.checkpoint())
    assert resumed.column("train/loss_scale") == (
        [16, 16, 16, 32] if precision == "16" else [1] * 4
    )


def test_sigkill_in_the_middle_of_a_checkpoint(tmp_path, unbroken):
    flags = (*SIX, *AUTO, "--checkpoint_every_n_steps", 2)
    prepare = partial(faults.killed_while_saving, 4)
    killed = train_with("single", tmp_path / "run", *flags, prepare=prepare).wait(-signal.SIGKILL)
    assert killed.checkpoint()["global_step"] == 2
    assert len(os.listdir(killed.folder / "checkpoints")) == 2

    resumed = train_with("single", tmp_path / "run", *flags).wait()
    assert_identical(resumed.checkpoint(), unbroken.checkpoint())
    assert resumed.column("step") == [1, 2, 3, 4, 5, 6]
    assert os.listdir(killed.folder / "checkpoints") == ["last.ckpt"]


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, unbroken):
    flags = (*SIX, *AUTO, "--checkpoint_every_n_steps", 2)
    full = train_with("single", tmp_path / "run", *flags, prepare=partial(faults.disk_fills_at, 3))
    assert "last.ckpt: File too large. Earlier checkpoints are intact" in full.wait(1).output
    assert "Traceback" not in full.output
    assert full.checkpoint()["global_step"] == 2
    resumed = train_with("single", tmp_path / "run", *flags).wait()
    assert_identical(resumed.checkpoint(), unbroken.checkpoint())


@pytest.mark.parametrize(("first", "second"), [("zero2", "accumulate"), ("accumulate", "zero2")])
def test_a_checkpoint_fits_any_number_of_ranks(first, second, tmp_path, from_start):
    def run(strategy, name, *flags):
        (tmp_path / name).mkdir(exist_ok=True)
        record = partial(faults.record_samples, tmp_path / name)
        return train_with(strategy, tmp_path / name / "run", *flags, prepare=record).wait()

    whole = run(first, "whole", *from_start, "--max_steps", 4)
    halfway = learned_state(run(first, "split", *from_start, "--max_steps", 2).checkpoint())
    resumed = run(second, "split", *AUTO, "--max_steps", 4)

    samples = faults.recorded_samples(tmp_path / "whole")
    assert len(set(samples)) == 8
    assert faults.recorded_samples(tmp_path / "split") == samples
    found, expected = learned_state(resumed.checkpoint()), learned_state(whole.checkpoint())
    for part in expected:
        assert relative_error(found[part], expected[part], halfway[part]) < 2e-3, part
    assert "world_size" in resumed.output
    assert "another global batch" not in resumed.output


def test_the_clock_writes_checkpoints(tmp_path):
    prepare = partial(faults.signal_at, 3, signal.SIGKILL, {0, 1})
    flags = (*SIX, "--checkpoint_every_n_minutes", 0)
    job = train_with("zero2", tmp_path / "run", *flags, prepare=prepare).wait(-9, -9)
    assert job.checkpoint()["global_step"] == 2


def test_resuming_needs_no_flags_repeated(finished):
    flags = [*positionals(finished.folder), *AUTO, "--max_steps", 7, "--accelerator", "cpu"]
    assert run_command("train", [str(flag) for flag in flags]) == 0
    assert finished.checkpoint()["global_step"] == 7
    assert (finished.config()["run"]["seed"], finished.config()["run"]["global_batch_size"]) == (
        7,
        2,
    )


def test_a_validation_set_that_is_left_out_is_a_listed_change(tmp_path, capsys):
    train(tmp_path / "run", *VALIDATION, "--max_steps", 0)
    train(tmp_path / "run", *AUTO, "--max_steps", 0)
    assert f"validation.structure_dir: {VALIDATION[1]} -> None" in capsys.readouterr().err


def test_data_that_changed_are_listed_and_a_copy_is_not(finished, tmp_path, capsys):
    arguments = command(finished.folder, *SIX, *AUTO, "--batch_size", 2)
    arguments[1] = str(shutil.copytree(arguments[1], tmp_path / "alignments"))
    assert run_command("train", arguments) == 0
    assert "The data differ" not in capsys.readouterr().err
    shutil.rmtree(tmp_path / "alignments/2hhb_B")
    assert run_command("train", arguments) == 0
    assert re.search(r"The data differ.*\n.*train.chains: 5 .* -> 4 ", capsys.readouterr().err)


def test_a_folder_that_holds_a_run_is_not_overwritten(finished, unbroken, capsys):
    files = {path: path.read_bytes() for path in finished.folder.rglob("*") if path.is_file()}
    other = ("--resume_from_ckpt", unbroken.folder / "checkpoints/last.ckpt")
    for flags in ((), other, (*other, "--resume_model_weights_only")):
        assert run_command("train", command(finished.folder, *flags)) == 1
        assert "already holds a run" in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in files}


def test_auto_takes_the_newest_whole_checkpoint(tmp_path, capsys):
    flags = ("--train_epoch_len", 1, "--max_epochs", 3, "--checkpoint_every_epoch")
    run = train(tmp_path / "run", *flags)
    expected, folder = run.checkpoint(), run.folder / "checkpoints"
    assert sorted(os.listdir(folder)) == ["0-1.ckpt", "1-2.ckpt", "2-3.ckpt", "last.ckpt"]
    assert run_command("train", command(run.folder, "--resume_from_ckpt", folder / "0-1.ckpt")) == 1
    assert "the run has reached step 3" in capsys.readouterr().err

    os.truncate(folder / "last.ckpt", 5000)
    content = bytearray((folder / "2-3.ckpt").read_bytes())
    weight = max(expected["state_dict"].values(), key=lambda w: w.abs().sum()).numpy().tobytes()
    content[content.index(weight) + 5] ^= 1
    (folder / "2-3.ckpt").write_bytes(content)
    train(run.folder, *flags, *AUTO)
    assert "1-2.ckpt at step 2" in capsys.readouterr().err
    assert_identical(run.checkpoint(), expected)

    for path in folder.iterdir():
        os.truncate(path, 100)
    assert run_command("train", command(run.folder, *flags, *AUTO)) == 1
    assert "No checkpoint in" in capsys.readouterr().err


def test_what_cannot_be_resumed_says_why(finished, start_weights, tmp_path, capsys):
    newer, foreign = tmp_path / "newer.ckpt", tmp_path / "foreign.ckpt"
    torch.save(finished.checkpoint() | {"openfold_format": 2}, newer)
    torch.save({"state_dict": {}, "hyper_parameters": tmp_path}, foreign)
    last = finished.folder / "checkpoints/last.ckpt"
    for flags, message in [
        ((newer,), "has format version 2"),
        ((foreign,), "give it as --init_weights"),
        ((start_weights,), "give it as --init_weights"),
        ((tmp_path / "absent.ckpt",), "absent.ckpt: No such file"),
        ((last, "--set", "globals.c_z=16"), "holds another network"),
    ]:
        assert run_command("train", command(tmp_path / "new", "--resume_from_ckpt", *flags)) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
    assert read_checkpoint(last).step == 6


def test_two_jobs_cannot_share_a_folder(tmp_path, capsys):
    job = Job(command(tmp_path / "run", *SIX), ranks=1, prepare=partial(faults.stall_at, 1, 0))
    try:
        wait_until((job.folder / "config.json").exists, "the first job")
        assert run_command("train", command(job.folder, *SIX, *AUTO)) == 1
        assert "Another job is training" in capsys.readouterr().err
    finally:
        job.kill()


def test_too_many_skipped_chains_end_the_run_with_a_checkpoint(tmp_path, monkeypatch, capsys):
    def load(store, index):
        if store.catalog.name(index).startswith("2gtl"):  # three of the five
            raise InputError("cut short")
        return store.read(index)

    monkeypatch.setattr("openfold.data.store.ChainStore.load", load)
    run = Run(tmp_path / "run")
    assert run_command("train", command(run.folder, "--max_steps", 99, "--batch_size", 2)) == 1
    assert (
        "could not be used, which is more than guard.max_skipped_share" in capsys.readouterr().err
    )
    step = run.checkpoint()["global_step"]
    assert 10 < run.column("train/skipped_chains")[-1] < 20 and step < 20
    flags = ["--resume_from_ckpt", "auto", "--max_steps", step + 15, "--batch_size", 2]
    train(run.folder, *flags, settings={"guard.max_skipped_share": 1})
