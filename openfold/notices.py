"""Where the package's log goes, and which ranks speak."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_logger = logging.getLogger("openfold")
# As `extra`, it puts the time before a line.
TIMED = {"is_timed": True}


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, since progress bars and callers replace it."""

    times_every_line = False

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        if self.times_every_line or getattr(record, "is_timed", False):
            prefix = time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(record.created)) + prefix
        with suppress(OSError):  # a log on a full disk, or a closed terminal, must not end a job
            # In one piece, or the lines of ranks that share a log would run into each other.
            print(f"{prefix}{self.format(record)}\n", end="", file=sys.stderr, flush=True)


def show_notices() -> None:
    if not any(isinstance(handler, _StderrHandler) for handler in _logger.handlers):
        _logger.addHandler(_StderrHandler())
        _logger.setLevel(logging.INFO)


def show_notices_unless_handled() -> None:
    """A script that has set up logging keeps its own."""
    if not _logger.hasHandlers():
        show_notices()


@contextmanager
def with_times() -> Iterator[None]:
    """Meanwhile every line begins with the time."""
    before, _StderrHandler.times_every_line = _StderrHandler.times_every_line, True
    try:
        yield
    finally:
        _StderrHandler.times_every_line = before


def speak_as_rank(rank: int, *, setting_up: bool) -> None:
    """All ranks have the same to say while they set up. After that, each warns of its own."""
    if rank > 0:
        _logger.setLevel(logging.ERROR if setting_up else logging.WARNING)
