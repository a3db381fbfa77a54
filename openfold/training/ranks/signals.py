"""Signals that ask a run to save and stop, and what SLURM is told afterwards."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from openfold.training.ranks import slurm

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

    def __init__(self, caution: str = "") -> None:
        """`caution` is said at once, since the process may not live to the end of the step."""
        self.signal: int | None = None
        self._caution = caution

    def __call__(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT == self.signal:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        if self.signal is None:
            self.signal = number
            with suppress(RuntimeError):  # the signal came in the middle of another line
                name = signal.Signals(number).name
                log.info("Got %s: saving at the end of this step.%s", name, self._caution)


def requeue_under_slurm(received: int, launcher: str = "slurm") -> None:
    """Put a job that a signal has stopped back in the queue, unless SLURM is ending it."""
    # Without a launcher the job is someone's allocation, and SIGTERM is their `kill`.
    is_meant = received == signal.SIGUSR1 or (received == signal.SIGTERM and launcher != "local")
    job = slurm.own_job()
    if job and is_meant and not slurm.why_it_ends(job):  # a cancelled job must stay cancelled
        slurm.requeue(job)
