"""What torchrun does with signals, as far as its workers can tell. No torch here."""

import logging
import os

from openfold.training.ranks.slurm import own_job

log = logging.getLogger(__name__)

_GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


def grace_seconds() -> float | None:
    """From a signal until torchrun kills this worker. None if torchrun did not start it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    given = os.environ.get(_GRACE, "")
    return float(given) if given.isdigit() else 30.0


def caution_at_signal() -> str:
    if (grace := grace_seconds()) is None:
        return ""
    return (
        f" torchrun kills its workers {grace:g} s after a signal ({_GRACE}). Unless a line says "
        "that the step is saved, the steps since the last checkpoint are lost."
    )


def say_if_too_slow(step_seconds: float) -> bool:
    """Whether a step, with as long again for saving, outlasts the grace."""
    grace = grace_seconds()
    if grace is None or 2 * step_seconds < grace:
        return False
    log.warning(
        "A step takes %.1f s, and torchrun kills its workers %g s after a signal, which may be "
        "too soon to save. Start it with %s=%d in its environment.",
        *(step_seconds, grace, _GRACE, 60 + 2 * step_seconds),
    )
    return True


def say_if_deaf_to_the_time_limit() -> None:
    forwarded = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")
    if grace_seconds() is not None and own_job() and "SIGUSR1" not in forwarded:
        log.warning(
            "torchrun does not pass SIGUSR1 on, so `sbatch --signal=USR1` would end this job "
            "without a checkpoint. Give torchrun --signals-to-handle=SIGTERM,SIGINT,SIGUSR1."
        )
