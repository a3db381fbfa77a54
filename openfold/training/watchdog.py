"""Ends a rank that hangs where no collective's timeout would, so that its job can be retried."""

import faulthandler
import logging
import os
import threading
from typing import Any

from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.training.ranks import torchrun
from openfold.training.ranks.cluster import host_name

log = logging.getLogger(__name__)

_STDERR = 2


class Watchdog(StepCallback):
    """Watches from the first step until it is closed."""

    def __init__(self, rank: int, rank_timeout: float) -> None:
        # Twice, so that a rank which only waits for another gets its error first, and saves.
        self._rank, self._seconds = rank, min(2 * rank_timeout, threading.TIMEOUT_MAX / 2)
        self._timer: threading.Timer | None = None
        self._steps, self._has_warned = 0, False

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        self._rewind()
        self._steps += 1
        if self._steps > 1 and self._rank == 0 and not self._has_warned:  # the first is slow
            self._has_warned = torchrun.say_if_too_slow(result.seconds)

    def _rewind(self, *_: Any, **__: Any) -> None:
        self.close()
        self._timer = threading.Timer(self._seconds, self._end_the_rank)
        self._timer.daemon = True
        self._timer.start()
        # This one needs no GIL, which the code that hangs may be holding.
        faulthandler.dump_traceback_later(self._seconds + 30, exit=True, file=_STDERR)

    on_train_batch_start = on_validation_batch_end = on_train_end = on_exception = _rewind

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            faulthandler.cancel_dump_traceback_later()

    def _end_the_rank(self) -> None:
        log.error(
            "Rank %d on %s has been in one step for %g s, twice --rank_timeout, and is ended. "
            "Continue with --resume_from_ckpt auto. It was here:",
            *(self._rank, host_name(), self._seconds),
        )
        faulthandler.dump_traceback(_STDERR)
        os._exit(1)
