"""Signals that ask a run to save and stop, and what SLURM is told afterwards."""

import logging
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def handling(signals: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler` for a while. Only the main thread may, so elsewhere this does nothing."""
    allowed = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in signals if allowed}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


class StopRequest:
    """A signal handler that only takes note: the ranks agree to stop at the end of the step."""

    def __init__(self) -> None:
        self.signal: int | None = None

    def __call__(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT == self.signal:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = self.signal or number


def requeue_under_slurm(received: int) -> None:
    """Put a job that a signal has stopped back in the queue, unless SLURM is ending it."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if not job.isdigit() or received == signal.SIGINT:
        return
    try:
        # scancel sends SIGTERM too, and a cancelled job must stay cancelled.
        if received == signal.SIGTERM and re.search(
            r"JobState=(CANCELLED|COMPLETING)", _scontrol("show", "job", job)
        ):
            return
        _scontrol("requeue", job)
        log.info("Requeued SLURM job %s.", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or error
        log.warning("Could not requeue SLURM job %s; submit it again. %s", job, reason)


def _scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout
