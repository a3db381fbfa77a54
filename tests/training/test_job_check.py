"""`openfold doctor` under a launcher."""

import os
import re
from functools import partial

import pytest

from openfold.benchmarks import doctor, job_check
from openfold.cli.main import run_command
from tests.training.jobs import Job, torchrun_environment


def on_two_hosts(rank, count):
    return torchrun_environment(rank, count) | {"SLURMD_NODENAME": f"host{rank}"}


def briefly(rank):
    doctor.examine = lambda: print("The machine is checked.") is None


@pytest.mark.slow
def test_the_job_is_checked_before_the_machine(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    job = Job(
        ["--folder", str(folder)], 2, briefly, on_two_hosts, "doctor", tmp_path / "job"
    ).wait()
    lines = ["2 ranks on 2 host", "rank 0 +host0", "rank 1 +host1", r"all-reduce .* [\d.]+ GB/s"]
    lines += ["the same folder for all", "The machine is checked"]
    assert re.search(".*".join(lines), job.logs[0].read_text(), re.DOTALL)
    assert job.output.count("The machine is checked") == 1
    assert not list(folder.iterdir())


def on_a_disk_and_a_torch_of_its_own(root, rank):
    (root / str(rank) / "scratch").mkdir(parents=True)
    os.chdir(root / str(rank))
    job_check.FOLDER_PATIENCE_SECONDS = 0
    job_check.versions = lambda: f"torch {rank}"


@pytest.mark.slow
def test_a_host_that_differs_is_named(tmp_path):
    prepare = partial(on_a_disk_and_a_torch_of_its_own, tmp_path)
    arguments = ["--folder", "scratch"]
    job = Job(arguments, 2, prepare, on_two_hosts, "doctor", tmp_path / "job")
    assert job.wait(1, 1).output.count("FAILED") == 2
    assert "host1 does not share scratch with host0" in job.output
    assert "host1 has torch 1, but rank 0 has torch 0" in job.output


def test_two_ranks_on_one_card_are_a_fault():
    members = [job_check._Member("host", "cuda:0", card, "torch") for card in "aba"]
    assert job_check._mismatches(members) == ["ranks 0 and 2 have the same card"]


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        (["--job_only"], 1, "Start the command with srun"),
        (["--folder", "."], 1, "Start the command with srun"),
        (["--job_only", "--full"], 2, "not both"),
        (["--full"], 2, "as a single process"),
    ],
)
def test_flags_that_cannot_act_are_refused(flags, ranks, message, monkeypatch, capsys):
    for name, value in torchrun_environment(0, ranks).items():
        monkeypatch.setenv(name, str(value))
    assert run_command("doctor", flags) == 1
    assert message in capsys.readouterr().err
