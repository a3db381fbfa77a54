"""Launchers: reading their variables, and real jobs on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch

from openfold.cli.main import main
from openfold.errors import InputError
from openfold.training.ranks.cluster import Placement, find_placement, first_host, free_port
from openfold.training.ranks.group import joined
from openfold.training.ranks.signals import requeue_under_slurm
from tests.support import REPOSITORY
from tests.training import faults
from tests.training.jobs import TIMEOUT, Job, Run, command, train_with, wait_until

SLURM = {
    "SLURM_JOB_ID": "123456",
    "SLURM_JOB_NAME": "openfold",
    "SLURM_NTASKS": "8",
    "SLURM_NNODES": "2",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NODELIST": "gpu[07-08]",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}
MPICH = {"PMI_SIZE": "2", "PMI_RANK": "1", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
TORCHRUN = {"WORLD_SIZE": "6", "RANK": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "3"}
DEEPSPEED = {"WORLD_SIZE": "6", "RANK": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "3"}
MASTER = {"MASTER_ADDR": "first", "MASTER_PORT": "1234"}
ONE_TASK = SLURM | {"SLURM_NTASKS": "1", "SLURM_NNODES": "1"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, Placement()),
        (SLURM, Placement("slurm", 5, 1, 4, 2, "gpu07", 18456)),
        (SLURM | MASTER, Placement("slurm", 5, 1, 4, 2, "first", 1234)),
        (SLURM | {"SLURM_JOB_NAME": "bash"}, Placement()),
        (OPEN_MPI | MASTER, Placement("mpi", 3, 1, 2, 2, "first", 1234)),
        (MPICH, Placement("mpi", 1, 1, 2, 1, "127.0.0.1", 29500)),
        (ONE_TASK | TORCHRUN | MASTER, Placement("torchrun", 4, 1, 3, 2, "first", 1234)),
        (DEEPSPEED | MASTER, Placement("torchrun", 4, 1, 3, 2, "first", 1234)),
    ],
)
def test_the_launcher_is_recognised(env, expected):
    assert find_placement("auto", None, None, env) == expected


@pytest.mark.parametrize(
    ("env", "devices", "nodes", "advice"),
    [
        (ONE_TASK, 4, None, "--ntasks-per-node=4"),
        (SLURM, 4, 1, "--devices 4 --num_nodes 2"),
        (SLURM | {"SLURM_NTASKS": "7"}, None, None, "not spread evenly"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "5,3"}, None, None, "not spread evenly"),
        (SLURM | {"SLURM_SUBMIT_DIR": "."}, None, None, "without srun"),
        (TORCHRUN | MASTER, 2, None, "--nproc-per-node=2"),
        (OPEN_MPI, None, None, "MASTER_ADDR"),
        ({}, 2, 2, "needs a launcher"),
    ],
)
def test_a_job_that_would_hang_fails_at_once(env, devices, nodes, advice):
    with pytest.raises(InputError, match=advice):
        find_placement("auto", devices, nodes, env)


def test_detection_can_be_turned_off():
    assert find_placement("local", 4, None, ONE_TASK) == Placement(devices=4)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a1,b2", "a1"), ("n[003,007-009],m1", "n003"), ("r[1-2]n[05-06]", "r1n05")],
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first


@pytest.fixture
def slurm_programs(tmp_path, monkeypatch):
    """Stand-ins for scontrol and srun. Returns a function that lists their calls."""
    folder, calls = tmp_path / "bin", tmp_path / "calls"
    folder.mkdir()
    calls.touch()
    scripts = {
        "scontrol": 'echo "JobState=${JOB_STATE:-RUNNING}"',
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    }
    for name, body in scripts.items():
        (folder / name).write_text(f'#!/bin/bash\necho {name} "$1" "$2" >> "{calls}"\n{body}\n')
        (folder / name).chmod(0o755)
    programs = [str(folder), os.path.dirname(sys.executable), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(programs))
    return lambda: calls.read_text().splitlines()


@pytest.mark.parametrize(
    ("number", "state", "requeued"),
    [
        (signal.SIGUSR1, "RUNNING", True),
        (signal.SIGTERM, "RUNNING", True),
        (signal.SIGTERM, "COMPLETING", False),
        (signal.SIGINT, "RUNNING", False),
    ],
)
def test_only_a_job_that_should_go_on_is_requeued(
    number, state, requeued, slurm_programs, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("JOB_STATE", state)
    requeue_under_slurm(number)
    assert ("scontrol requeue 42" in slurm_programs()) == requeued


def two_nodes(rank, count, restarts=0):
    tasks = {"SLURM_NTASKS": count, "SLURM_NNODES": count, "SLURM_RESTART_COUNT": restarts}
    return SLURM | tasks | {"SLURM_PROCID": rank, "SLURM_LOCALID": 0, "SLURM_NODELIST": "127.0.0.1"}


@pytest.mark.slow
def test_two_slurm_nodes_train_requeue_and_go_on(tmp_path, slurm_programs):
    flags = ["--num_nodes", 2, "--devices", 1, "--max_steps", 3]
    flags += ["--deepspeed_config_path", REPOSITORY / "deepspeed_config.json"]
    arguments = command(tmp_path / "run", *flags)
    warn = partial(faults.signal_at, 2, signal.SIGUSR1, {0, 1})
    job = Job(arguments, prepare=warn, environment=two_nodes).wait(*[128 + signal.SIGUSR1] * 2)
    assert slurm_programs() == ["scontrol requeue 123456"]

    Job(arguments, environment=partial(two_nodes, restarts=1)).wait()
    assert "at step 2" in job.output
    assert job.checkpoint()["progress"]["updates"] == 3
    assert job.config()["run"]["world_size"] == 2


def open_mpi(rank, count):
    values = (count, rank, rank, count)
    return dict(zip(OPEN_MPI, values, strict=True))


@pytest.mark.slow
def test_mpi_ranks_train(tmp_path):
    job = Job(command(tmp_path / "run", "--mpi_plugin", "--max_steps", 1), environment=open_mpi)
    assert job.wait().config()["run"]["global_batch_size"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_a_dead_rank_ends_the_job(strategy, tmp_path):
    prepare = partial(faults.signal_at, 2, signal.SIGKILL, {1})
    job = train_with(strategy, tmp_path / "run", prepare=prepare).wait(1, -signal.SIGKILL)
    assert "no contact with the other ranks" in job.output
    assert "Traceback" not in job.output


@pytest.mark.slow
def test_a_silent_rank_ends_the_job_within_the_timeout(tmp_path):
    stall = partial(faults.stall_at, 2, 1)
    job = train_with("ddp", tmp_path / "run", "--rank_timeout", 10, prepare=stall)
    job.processes[0].join(TIMEOUT)
    job.processes[1].kill()
    assert "did not answer within 10 s" in job.wait(1, -signal.SIGKILL).output


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Application timeout caused pair closure", InputError),
        ("Connection closed by peer [127.0.0.1]:4000", InputError),
        ("Timed out waiting 10000ms for recv operation to complete", InputError),
        ("mat1 and mat2 shapes cannot be multiplied", RuntimeError),
    ],
)
def test_only_a_lost_link_is_reported_as_one(message, expected, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError(message)

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.distributed, "init_process_group", fail)
    with pytest.raises(expected), joined(Placement(), torch.device("cpu"), 10, even_alone=True):
        pass


@contextmanager
def started(words, log):
    """A command in a process group of its own, of which nothing is left afterwards."""
    with open(log, "w") as stream:
        process = subprocess.Popen(
            [str(word) for word in words],
            cwd=REPOSITORY,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def has_stepped(run, process):
    return bool(run.column("step")) or process.poll() is not None


@pytest.mark.slow
def test_the_script_starts_its_own_ranks_and_survives_a_signal_to_every_process(tmp_path):
    run, log = Run(tmp_path / "run"), tmp_path / "log"
    flags = ["--devices", 2, "--deepspeed_config_path", "deepspeed_config.json"]
    arguments = command(
        run.folder, *flags, settings={"data.data_module.data_loaders.num_workers": 1}
    )
    with started([sys.executable, "train_openfold.py", *arguments], log) as process:
        wait_until(partial(has_stepped, run, process), "the first step")
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(TIMEOUT) == 128 + signal.SIGTERM, log.read_text()
    assert run.checkpoint()["global_step"] == run.column("step")[-1]
    assert log.read_text().count("Stopped by SIGTERM") == 1
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
def test_torchrun_starts_the_script(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    arguments = command(tmp_path / "run", "--max_steps", 1)
    with started([*launcher, "train_openfold.py", *arguments], tmp_path / "log") as process:
        assert process.wait(TIMEOUT) == 0, (tmp_path / "log").read_text()
    assert Run(tmp_path / "run").config()["run"]["world_size"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torch.distributed.launch", "deepspeed.launcher.runner"])
def test_a_launcher_that_adds_the_local_rank_starts_the_script(launcher, tmp_path):
    """The second is what the `deepspeed` command runs."""
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    flags = ["--nproc-per-node=2"]
    if launcher.startswith("deepspeed"):
        flags = [f"--hostfile={tmp_path / 'hosts'}", "--no_ssh_check"]
    flags += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    arguments = command(tmp_path / "run", "--max_steps", 1)
    words = [sys.executable, "-m", launcher, *flags, "train_openfold.py", *arguments]
    with started(words, tmp_path / "log") as process:
        assert process.wait(TIMEOUT) == 0, (tmp_path / "log").read_text()
    assert Run(tmp_path / "run").checkpoint()["run"]["world_size"] == 2


@pytest.mark.parametrize("flag", ["--local-rank=1", "--local_rank=1"])
def test_a_local_rank_without_a_launcher_is_refused(flag, tmp_path, capsys):
    assert main([flag, "train", *command(tmp_path / "run")]) == 1  # where a launcher puts it
    assert "this process is local rank 0" in capsys.readouterr().err


@pytest.mark.slow
def test_the_batch_script_trains(tmp_path, slurm_programs, monkeypatch):
    for name, value in (ONE_TASK | {"SLURM_CPUS_PER_TASK": "8"}).items():
        monkeypatch.setenv(name, value)
    arguments = command(tmp_path / "my run", "--max_steps", 1)
    with started(["bash", "scripts/slurm/train.sbatch", *arguments], tmp_path / "log") as process:
        assert process.wait(TIMEOUT) == 0, (tmp_path / "log").read_text()
    assert slurm_programs() == ["srun --kill-on-bad-exit=1 --cpus-per-task=8"]
    assert Run(tmp_path / "my run").checkpoint()["global_step"] == 1
