"""What a job asks of SLURM: whether it is being ended, and to be queued again. No torch here."""

import logging
import os
import re
import subprocess

from openfold.data.loading.workers import job_signals_held

log = logging.getLogger(__name__)

TIME_LIMIT = "TimeLimit"


def own_job() -> str | None:
    """As scontrol names it. One task of an array has the id that stands for all of them."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK"))
    if array.isdigit() and task.isdigit():
        return f"{array}_{task}"
    job = os.environ.get("SLURM_JOB_ID", "")
    return job if job.isdigit() else None


def why_it_ends(job: str) -> str | None:
    """SLURM's reason, which is "None" after scancel or a requeue. None while the job may go on."""
    try:
        record = _scontrol("show", "job", job)
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(r"^\s*JobState=(?!RUNNING)\w+ Reason=(\S+)", record, re.MULTILINE)
    return found[1] if found else None


def requeue(job: str) -> None:
    try:
        _scontrol("requeue", job)
        log.info("Requeued SLURM job %s.", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or error
        log.warning("Could not requeue SLURM job %s; submit it again. %s", job, reason)


def _scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    # SLURM answers a requeue with SIGTERM to all of the job, and scontrol may not have ended yet.
    with job_signals_held():
        done = subprocess.run(command, check=True, capture_output=True, text=True, timeout=60)
    return done.stdout
