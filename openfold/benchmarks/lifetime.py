"""A measuring process ends with the command that started it, even one that was killed."""

import ctypes
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from functools import partial

_PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Call it in a process that `multiprocessing` has started."""

    def watch(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=(parent,), daemon=True).start()


def killed_with_parent() -> Callable[[], object]:
    """The same for any program on Linux, as the `preexec_fn` of `subprocess`."""
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
