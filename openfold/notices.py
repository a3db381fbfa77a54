"""Where the package's log goes, and which ranks speak."""

import logging
import sys
from contextlib import suppress

_logger = logging.getLogger("openfold")


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, since progress bars and callers replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        with suppress(OSError):  # a log on a full disk, or a closed terminal, must not end a job
            print(prefix + self.format(record), file=sys.stderr, flush=True)


def show_notices() -> None:
    if not any(isinstance(handler, _StderrHandler) for handler in _logger.handlers):
        _logger.addHandler(_StderrHandler())
        _logger.setLevel(logging.INFO)


def show_notices_unless_handled() -> None:
    """A script that has set up logging keeps its own."""
    if not _logger.hasHandlers():
        show_notices()


def speak_as_rank(rank: int, *, setting_up: bool) -> None:
    """All ranks have the same to say while they set up. After that, each warns of its own."""
    if rank > 0:
        _logger.setLevel(logging.ERROR if setting_up else logging.WARNING)
