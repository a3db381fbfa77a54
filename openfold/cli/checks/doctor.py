"""`openfold doctor`: what works on this machine, and what to install for the rest."""

import argparse
import logging
from pathlib import Path

from openfold.errors import InputError
from openfold.notices import speak_as_rank
from openfold.training.ranks.cluster import Placement, find_placement

log = logging.getLogger(__name__)

_MINUTES, _REPORT = 7.5, Path("openfold_doctor.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The outputs and gradients of each back end and each fusion are compared with the plain "
        "code's on each kind of device. The status is 1 if one that is installed fails in the "
        "device's default precision or in fp32, or with --full if anything fails. Under srun, "
        "torchrun or mpirun it first checks the whole job: each rank's host and card, the rate of "
        "an all-reduce, and the shared folder."
    )
    add = parser.add_argument
    add("--full", action="store_true", help="also train, check the memory plan and time each op")
    add("--json", type=Path, metavar="FILE", help=f"the report of --full (default: {_REPORT})")
    add("--minutes", type=float, help=f"the longest that --full may take (default: {_MINUTES})")
    add("--folder", type=Path, help="the folder that a job's ranks must share (default: this one)")
    add("--job_only", action="store_true", help="under a launcher, stop after checking the job")


def run(args: argparse.Namespace) -> int:
    report, minutes = getattr(args, "json", None), getattr(args, "minutes", None)
    folder, job_only = getattr(args, "folder", None), getattr(args, "job_only", False)
    is_full = getattr(args, "full", False)
    if not is_full and (report is not None or minutes is not None):
        raise InputError("--json and --minutes belong to --full.")
    if minutes is not None and not 0 < minutes <= 24 * 60:
        raise InputError(f"--minutes is {minutes:g}; it must be above 0, and at most a day.")
    if is_full and job_only:
        raise InputError("Give --full or --job_only, not both.")
    placement = _placement(is_needed=job_only or folder is not None)
    if placement.world_size > 1:
        if is_full:
            raise InputError("--full times one machine. Start it as a single process.")
        from openfold.benchmarks.job_check import examine_job

        speak_as_rank(placement.rank, setting_up=True)
        is_sound = examine_job(placement, folder or Path())
        if not is_sound or job_only or placement.rank > 0:
            return 0 if is_sound else 1
        print()
    if is_full:
        from openfold.benchmarks.checkup.run import examine_fully

        return 0 if examine_fully(report or _REPORT, minutes or _MINUTES) else 1
    from openfold.benchmarks.doctor import examine

    return 0 if examine() else 1


def _placement(*, is_needed: bool) -> Placement:
    try:
        placement = find_placement("auto", None, None)
    except InputError as error:  # such as in a batch script, without srun
        if is_needed:
            raise
        log.warning("Only this machine is checked. Training would be refused: %s", error)
        return Placement()
    if is_needed and placement.world_size == 1:
        raise InputError(
            "--folder and --job_only check a job of several ranks. Start the command with srun, "
            "torchrun or mpirun."
        )
    return placement
