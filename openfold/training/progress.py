"""How far a validation has come: a bar on a terminal, and now and then a line in a log file."""

import logging
import time
from typing import TextIO

from tqdm import tqdm

log = logging.getLogger(__name__)

LINE_EVERY_SECONDS = 30.0


class ValidationProgress:
    """Counts one rank's batches. Every rank has as many."""

    def __init__(self, batches: int, stream: TextIO, is_shown: bool) -> None:
        self._total, self._done = batches, 0
        self._bar = tqdm(
            desc="Validating",
            total=batches,
            unit="batch",
            file=stream,
            leave=False,
            dynamic_ncols=True,
            disable=None if is_shown else True,
        )
        self._writes_lines = is_shown and self._bar.disable
        self._began = time.monotonic()
        self._say()

    def advance(self) -> None:
        self._done += 1
        self._bar.update()
        if time.monotonic() >= self._next_line:
            self._say()

    def close(self) -> None:
        self._bar.close()

    def _say(self) -> None:
        now = time.monotonic()
        self._next_line = now + LINE_EVERY_SECONDS
        if self._writes_lines:
            spent = tqdm.format_interval(now - self._began)
            log.info("Validating: %d/%d batches, %s.", self._done, self._total, spent)
