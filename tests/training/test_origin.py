"""One command starts from weights and resumes, and the run records where it came from."""

import hashlib
import json
import shutil
import subprocess

import pytest
import torch

import openfold
from openfold.cli.main import run_command
from openfold.training.storage import origin
from openfold.weights.containers import read_notes
from tests.training.jobs import Run, assert_identical, command, train

AUTO = ("--resume_from_ckpt", "auto")


def origin_of(run):
    return json.loads((run.folder / "origin.json").read_text())


@pytest.fixture(scope="module")
def one_step(tmp_path_factory, start_weights):
    folder = tmp_path_factory.mktemp("origin") / "run"
    return train(folder, "--init_weights", start_weights, *AUTO, "--max_steps", 1)


@pytest.fixture
def run(one_step, tmp_path):
    return Run(shutil.copytree(one_step.folder, tmp_path / "run"))


def test_the_same_command_resumes_and_equals_upstreams_flags(run, start_weights, from_start):
    before = origin_of(run)
    train(run.folder, "--init_weights", start_weights, *AUTO, "--max_steps", 2)
    whole = train(run.folder.with_name("whole"), *from_start, "--max_steps", 2)
    assert_identical(run.checkpoint(), whole.checkpoint())
    assert run.checkpoint()["config"] == whole.checkpoint()["config"]
    assert origin_of(run) == before


def test_the_origin_is_recorded_and_travels_with_the_weights(one_step, start_weights):
    recorded = origin_of(one_step)
    assert recorded.pop("openfold_format") == 1
    assert (
        recorded["init_weights"]["sha256"] == hashlib.sha256(start_weights.read_bytes()).hexdigest()
    )
    (job,) = recorded["jobs"]
    assert job["code"]["version"] == openfold.__version__
    assert torch.__version__.startswith(job["libraries"]["torch"])
    assert job["data"]["train.chains"].startswith("5 (checksum")
    assert read_notes(one_step.folder / "weights.safetensors") == {"origin": recorded, "step": 1}


def test_a_job_with_other_libraries_is_added(run, monkeypatch, capsys):
    updated = origin._libraries() | {"numpy": "99"}
    monkeypatch.setattr(origin, "_libraries", lambda: updated)
    train(run.folder, *AUTO, "--max_steps", 1)
    assert [job["from_step"] for job in origin_of(run)["jobs"]] == [0, 1]
    assert "-> 99" in capsys.readouterr().err


def test_other_weights_for_the_same_folder_are_refused_unless_requeued(run, monkeypatch, capsys):
    flags = ["--init_weights", run.folder / "weights.safetensors", *AUTO, "--max_steps", 1]
    assert run_command("train", command(run.folder, *flags)) == 1
    assert "started from other weights" in capsys.readouterr().err
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(run.folder, *flags)
    assert "The requeued job goes on" in capsys.readouterr().err


def test_the_commit_is_that_of_the_package_and_edits_are_noticed(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        return subprocess.check_output(
            ["git", "-C", tmp_path, *identity, *words], text=True
        ).strip()

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "someone's project")
    (tmp_path / "__init__.py").touch()
    assert origin._checkout(tmp_path) == {"commit": None, "edited": None}
    git("add", "__init__.py")
    git("commit", "-q", "-m", "the package")
    assert origin._checkout(tmp_path) == {"commit": git("rev-parse", "HEAD"), "edited": False}
    (tmp_path / "layer.py").touch()
    assert origin._checkout(tmp_path)["edited"]
