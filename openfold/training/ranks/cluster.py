"""Where this process stands in a job, read from the launcher's environment. No torch here."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from openfold.errors import InputError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
RETRY_VARIABLE = "OPENFOLD_IS_RETRY"

# World size, rank, local rank and ranks on this node, for Open MPI, then MPICH and Intel MPI.
_MPI_VARIABLES = (
    (
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# The deepspeed launcher sets the same, but has its own name for the last.
_TORCHRUN_VARIABLES = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
_FIXES = {
    "slurm": "request --nodes={nodes} --ntasks-per-node={devices} and start the script with srun",
    "torchrun": (
        "pass --nnodes={nodes} --nproc-per-node={devices} to torchrun (to deepspeed: "
        "--num_nodes {nodes} --num_gpus {devices})"
    ),
    "mpi": "start {total} MPI processes, {devices} on each node",
}


@dataclass(frozen=True)
class Placement:
    """One rank's place. `launcher` is "local" where we start the ranks ourselves."""

    launcher: str = "local"
    rank: int = 0
    local_rank: int = 0
    devices: int = 1  # ranks on each node
    num_nodes: int = 1
    address: str = LOOPBACK
    port: int | None = None

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes


def find_placement(
    launcher: str,
    devices: int | None,
    num_nodes: int | None,
    env: Mapping[str, str] = os.environ,
) -> Placement:
    """Read the launcher's variables, and check them against the counts the user gave."""
    if launcher == "auto":
        launcher = _detect_launcher(env)
    if launcher == "local":
        if (num_nodes or 1) > 1:
            raise InputError(
                f"--num_nodes {num_nodes} needs a launcher that starts the ranks on every node: "
                "srun (see scripts/slurm/train.sbatch), torchrun or mpirun."
            )
        return Placement(devices=devices or 1)
    found = _from_slurm(env) if launcher == "slurm" else _from_ranks(launcher, env)
    _check_counts(found, devices or found.devices, num_nodes or found.num_nodes)
    return found


def is_requeued() -> bool:
    """A requeued or retried job runs its command again as it was, and it is the same run."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0" or RETRY_VARIABLE in os.environ


def host_name() -> str:
    """Under SLURM, the name that `--exclude` takes."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def first_host(node_list: str) -> str:
    """The first name of a SLURM node list such as `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0].strip()


def _detect_launcher(env: Mapping[str, str]) -> str:
    # torchrun and mpirun are often started inside a SLURM job, and then they own the ranks.
    if all(name in env for name in _TORCHRUN_VARIABLES[:3]):
        return "torchrun"
    if any(names[2] in env for names in _MPI_VARIABLES):
        return "mpi"
    interactive = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return "slurm" if "SLURM_NTASKS" in env and not interactive else "local"


def _number(env: Mapping[str, str], name: str, launcher: str) -> int:
    if not env.get(name, "").isdigit():
        raise InputError(
            f"The {launcher} launcher should have set {name} to a number, but it is "
            f"{env.get(name, 'not set')}. Pass --launcher local to start the ranks without it."
        )
    return int(env[name])


def _ranks_per_node(tasks: int, nodes: int, uneven: bool = False) -> int:
    if uneven or min(tasks, nodes) < 1 or tasks % nodes:
        raise InputError(
            f"The job's {tasks} tasks are not spread evenly over its {nodes} nodes. Start the "
            "same number on each (under SLURM: --ntasks-per-node)."
        )
    return tasks // nodes


def _from_slurm(env: Mapping[str, str]) -> Placement:
    tasks = _number(env, "SLURM_NTASKS", "slurm")
    nodes = _number(env, "SLURM_NNODES", "slurm") if "SLURM_NNODES" in env else 1
    if tasks == 1 and nodes == 1:
        return Placement("slurm")
    # The batch script sees the job's task count too, but it is not a step.
    if "SLURM_SUBMIT_DIR" in env and not {"SLURM_STEP_ID", "SLURM_STEPID"} & set(env):
        raise InputError(
            f"This SLURM job has {tasks} tasks, but the script was started without srun, so the "
            "other ranks would never join. Put srun before the command, or pass --launcher local."
        )
    layout = re.sub(r"\(x\d+\)", "", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    devices = _ranks_per_node(tasks, nodes, uneven=len(set(layout.split(","))) > 1)
    hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST") or ""
    job = env.get("SLURM_JOB_ID", "")
    # Jobs that share a node must not share a port.
    port = 15000 + int(job) % 10000 if job.isdigit() else DEFAULT_PORT
    return Placement(
        "slurm",
        _number(env, "SLURM_PROCID", "slurm"),
        _number(env, "SLURM_LOCALID", "slurm"),
        devices,
        nodes,
        *_meeting_point(env, nodes, first_host(hosts) if nodes > 1 else "", port),
    )


def _from_ranks(launcher: str, env: Mapping[str, str]) -> Placement:
    choices = _MPI_VARIABLES if launcher == "mpi" else (_TORCHRUN_VARIABLES,)
    names = next((names for names in choices if names[0] in env), choices[0])
    tasks, rank, local_rank = (_number(env, name, launcher) for name in names[:3])
    size = next(filter(env.__contains__, names[3:]), None)
    local = _number(env, size, launcher) if size else tasks
    nodes = max(tasks // max(local, 1), 1)
    devices = _ranks_per_node(tasks, nodes, uneven=local * nodes != tasks)
    meeting_point = _meeting_point(env, nodes, "", DEFAULT_PORT)
    return Placement(launcher, rank, local_rank, devices, nodes, *meeting_point)


def _meeting_point(env: Mapping[str, str], nodes: int, host: str, port: int) -> tuple[str, int]:
    address = env.get("MASTER_ADDR") or host or (LOOPBACK if nodes == 1 else "")
    if not address:
        raise InputError(
            "A job on several nodes needs MASTER_ADDR, the name of the first node, in every "
            "rank's environment (Open MPI: mpirun -x MASTER_ADDR=NAME)."
        )
    return address, _number(env, "MASTER_PORT", "job's") if "MASTER_PORT" in env else port


def _check_counts(found: Placement, devices: int, nodes: int) -> None:
    if (devices, nodes) == (found.devices, found.num_nodes):
        return
    fix = _FIXES[found.launcher].format(nodes=nodes, devices=devices, total=nodes * devices)
    raise InputError(
        f"--devices {devices} and --num_nodes {nodes} ask for {devices * nodes} ranks, but "
        f"{found.launcher} started {found.devices} on each of {found.num_nodes} node(s). Either "
        f"{fix}, or pass --devices {found.devices} --num_nodes {found.num_nodes}. On one node, "
        "--launcher local ignores the launcher and starts the ranks itself."
    )
