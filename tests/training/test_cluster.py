"""Launchers: reading their variables, and real jobs on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch

from openfold.cli.main import main
from openfold.errors import InputError
from openfold.training.ranks import slurm
from openfold.training.ranks.cluster import (
    Placement,
    find_placement,
    first_host,
    free_port,
    host_name,
)
from openfold.training.ranks.group import joined
from openfold.training.ranks.hardware import claim_device
from openfold.training.ranks.signals import requeue_under_slurm
from openfold.training.storage.journal import Journal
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


@pytest.mark.parametrize(
    ("number", "launcher", "state", "requeued"),
    [
        (signal.SIGUSR1, "slurm", "RUNNING", True),
        (signal.SIGUSR1, "local", "RUNNING", True),
        (signal.SIGUSR1, "slurm", "COMPLETING", False),  # scancel came during the last step
        (signal.SIGTERM, "slurm", "RUNNING", True),
        (signal.SIGTERM, "local", "RUNNING", False),
        (signal.SIGTERM, "slurm", "COMPLETING", False),
        (signal.SIGINT, "slurm", "RUNNING", False),
    ],
)
def test_only_a_job_that_should_go_on_is_requeued(
    number, launcher, state, requeued, scontrol, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    scontrol.answer(state)
    requeue_under_slurm(number, launcher)
    assert scontrol.requeued() == ["42"] * requeued


def test_a_task_of_an_array_requeues_only_itself(scontrol, monkeypatch):
    for name, value in {"JOB_ID": "42", "ARRAY_JOB_ID": "42", "ARRAY_TASK_ID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    requeue_under_slurm(signal.SIGUSR1)
    assert scontrol.requeued() == ["42_0"]


def test_sigterm_to_a_run_inside_an_allocation_leaves_the_job_alone(
    tmp_path, scontrol, monkeypatch
):
    for name, value in ONE_TASK.items():
        monkeypatch.setenv(name, value)
    faults.before_step(1, lambda _: signal.raise_signal(signal.SIGTERM), monkeypatch.setattr)
    arguments = command(tmp_path / "run", "--launcher", "local")
    assert main(["train", *arguments]) == 128 + signal.SIGTERM
    assert scontrol.requeued() == []


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 3)])
def test_gpus_per_task_works_and_says_what_is_better(visible, index, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _device: None)
    assert claim_device("cuda", Placement("slurm", 3, 3, 4)).index == index
    assert ("Use --gpus-per-node=4" in caplog.text) == (visible == 1)


def slow_to_finish(events, rank):
    """Each rank takes its time where the other could overtake it."""

    def noted(event, function):
        def slowly(*arguments):
            time.sleep(1)
            function(*arguments)
            note(event)

        return slowly

    def note(event):
        with open(events, "a") as stream:
            print(event, file=stream)

    if rank == 0:
        slurm.requeue = noted("requeued", slurm.requeue)
    else:
        Journal.close = noted("closed", Journal.close)
        leave = torch.distributed.destroy_process_group
        torch.distributed.destroy_process_group = lambda: (note("left"), leave())


def two_nodes(rank, count, restarts=0):
    tasks = {"SLURM_NTASKS": count, "SLURM_NNODES": count, "SLURM_RESTART_COUNT": restarts}
    return SLURM | tasks | {"SLURM_PROCID": rank, "SLURM_LOCALID": 0, "SLURM_NODELIST": "127.0.0.1"}


@pytest.mark.slow
def test_two_slurm_nodes_train_requeue_and_go_on(tmp_path, scontrol):
    flags = ["--num_nodes", 2, "--devices", 1, "--max_steps", 3]
    flags += ["--deepspeed_config_path", REPOSITORY / "deepspeed_config.json"]
    arguments = command(tmp_path / "run", *flags)
    warn = partial(faults.signal_at, 2, signal.SIGUSR1, {0, 1})
    prepare = partial(faults.together, [warn, partial(slow_to_finish, tmp_path / "events")])
    job = Job(arguments, prepare=prepare, environment=two_nodes).wait(*[128 + signal.SIGUSR1] * 2)
    assert scontrol.requeued() == ["123456"]
    assert (tmp_path / "events").read_text().split() == ["closed", "requeued", "left"]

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
    assert f"No sign of life from rank 1 on {host_name()}. Continue" in job.output
    assert "Traceback" not in job.output


@pytest.mark.slow
def test_a_silent_rank_ends_the_job_within_the_timeout(tmp_path):
    stall = partial(faults.stall_at, 2, 1)
    job = train_with("ddp", tmp_path / "run", "--rank_timeout", 10, prepare=stall)
    waiting, stalled = (log.read_text() for log in job.wait(1, 1).logs)
    # NCCL would end the process at the timeout, so the warning must come before it.
    named = f"keeping the others waiting: rank 1 on {host_name()}."
    assert re.search(f"warning: Alive, but {named}\n.*within 10 s.*{named}", waiting, re.DOTALL)
    assert re.search(r"Rank 1 on \S+ has been in one step for 20 s.*faults.py", stalled, re.DOTALL)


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
def test_torchrun_starts_the_script_which_says_what_a_signal_would_cost(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    arguments = command(tmp_path / "run", "--max_steps", 3)
    with started([*launcher, "train_openfold.py", *arguments], tmp_path / "log") as process:
        assert process.wait(TIMEOUT) == 0, (tmp_path / "log").read_text()
    assert Run(tmp_path / "run").config()["run"]["world_size"] == 2
    log = (tmp_path / "log").read_text()
    assert log.count("torchrun does not pass SIGUSR1 on") == 1
    assert log.count("kills its workers 0 s after a signal, which may be too soon") == 1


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
