"""Runs a job's command again after a crash, for as long as that gets the run further.

No torch here: this process sits beside the ranks for the whole job.
"""

import logging
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from openfold.data.loading.workers import describe_exit
from openfold.training.ranks import slurm
from openfold.training.ranks.cluster import RETRY_VARIABLE
from openfold.training.ranks.signals import STOP_SIGNALS, handling

log = logging.getLogger(__name__)

_STOPPED = {128 + number for number in STOP_SIGNALS}


def run_with_retries(command: Sequence[str], run_dir: Path, retries: int) -> int:
    """Returns the last attempt's status. Progress is a new checkpoint in `run_dir`."""
    job = _Job(command, run_dir)
    with handling(STOP_SIGNALS, job.hear):
        for retry in range(retries + 1):
            before = _last_saved(run_dir)
            status = job.attempt()
            if status == 0 or job.is_over(status):
                break
            failure = f"{Path(command[0]).name} {describe_exit(status)}"
            if retry and _last_saved(run_dir) == before:
                log.error("%s, and this retry saved no checkpoint. Giving up.", failure)
                break
            if retry == retries:
                log.error("%s, and no retry is left of %d. Giving up.", failure, retries)
                break
            log.warning(
                "%s. Retry %d of %d, from the last checkpoint.", failure, retry + 1, retries
            )
    return status if status >= 0 else 128 - status


def _last_saved(run_dir: Path) -> int:
    times = [0]
    with suppress(OSError):
        for path in run_dir.glob("checkpoints/*.ckpt"):
            with suppress(FileNotFoundError):  # one of the last few, and just removed
                times.append(path.stat().st_mtime_ns)
    return max(times)


class _Job:
    def __init__(self, command: Sequence[str], run_dir: Path) -> None:
        self._command, self._run_dir, self._id = command, run_dir, slurm.own_job()
        self._saved_at_start = _last_saved(run_dir)
        self._signals: list[int] = []
        self._was_signalled = self._is_requeued = False

    @property
    def _has_saved(self) -> bool:
        return _last_saved(self._run_dir) != self._saved_at_start

    def hear(self, number: int, _frame: object) -> None:
        self._signals.append(number)
        self._was_signalled = True

    def attempt(self) -> int:
        # Not before it has saved: what was refused in a folder of other work must be refused again.
        environment = os.environ | ({RETRY_VARIABLE: "1"} if self._has_saved else {})
        process = subprocess.Popen(self._command, env=environment)
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.5)
            while self._signals:
                number, reason = self._signals.pop(0), self._why_it_ends()
                if reason is None:  # else the ranks have it from SLURM, and srun would kill them
                    process.send_signal(number)
                elif reason == slurm.TIME_LIMIT:  # now, or we die with a rank that hangs
                    self._requeue_if_it_helps()

    def is_over(self, status: int) -> bool:
        """Whether the command was stopped, as opposed to having failed."""
        reason = self._why_it_ends()
        # Ranks that were still starting when the warning came have died of it.
        missed_warning = reason is None and status == 128 + signal.SIGUSR1
        if reason == slurm.TIME_LIMIT or missed_warning:
            self._requeue_if_it_helps()
            if not self._has_saved:
                log.error("The time is up, and this job saved no checkpoint. Give it more time.")
        return reason is not None or self._was_signalled or status in _STOPPED

    def _why_it_ends(self) -> str | None:
        return slurm.why_it_ends(self._id) if self._id else None

    def _requeue_if_it_helps(self) -> None:
        if self._id and self._has_saved and not self._is_requeued:
            self._is_requeued = True
            slurm.requeue(self._id)
