"""How many loader processes to start, and how they outlive signals but not their parent."""

import gc
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LINUX = sys.platform == "linux"
# Forked workers share the catalog and the imported libraries with their parent.
START_METHOD = "fork" if _LINUX else None

_MOST_WORKERS = 16  # far more than one GPU can keep up with
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def available_cores() -> int:
    """The cores this process may use, within its affinity mask and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if _LINUX else os.cpu_count() or 1
    try:
        quota, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return cores
    return min(cores, math.ceil(quota / period))


def default_workers(local_world_size: int) -> int:
    """This rank's share of the cores. A worker whose queue is full sleeps, so it costs no time."""
    cores = available_cores()
    # SLURM may have bound each rank's task to its own share already.
    per_node = os.environ.get("SLURM_CPUS_ON_NODE", "")
    share = max(cores, int(per_node) if per_node.isdigit() else 0) // local_world_size
    return max(1, min(_MOST_WORKERS, cores, share))


def describe_exit(status: int) -> str:
    """What became of a process, from its `exitcode`."""
    if status < 0:
        hint = " (often the sign of a machine out of memory)" if -status == signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{hint}"
    return f"ended with status {status}"


def _job_signals() -> set[signal.Signals]:
    return {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT}


@contextmanager
def job_signals_held() -> Iterator[None]:
    """Workers started in here are born with the signals that stop a job blocked.

    A scheduler sends those to every process, and the trainer still needs batches to reach the
    end of its step and save.
    """
    if not _LINUX:
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _job_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def start_worker(parent: int, _worker_id: int) -> None:
    gc.freeze()  # a collection would touch, and so copy, every object shared with the parent
    if _LINUX:
        threading.Thread(target=_follow_parent, args=(parent,), daemon=True).start()


def _follow_parent(parent: int) -> None:
    """Exit when the parent is gone or asks for it; swallow everyone else's signals."""
    while os.getppid() == parent:
        received = signal.sigtimedwait(_job_signals(), 1.0)
        if received and received.si_signo == signal.SIGTERM and received.si_pid == parent:
            break
    os._exit(0)
