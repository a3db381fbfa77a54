"""`openfold doctor`: what works on this machine, and what to install for the rest."""

import argparse
from pathlib import Path

from openfold.errors import InputError

_MINUTES, _REPORT = 7.5, Path("openfold_doctor.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The outputs and gradients of each back end and each fusion are compared with the plain "
        "code's on each kind of device. The status is 1 if one that is installed fails in the "
        "device's default precision or in fp32, or with --full if anything fails."
    )
    add = parser.add_argument
    add("--full", action="store_true", help="also train, check the memory plan and time each op")
    add("--json", type=Path, metavar="FILE", help=f"the report of --full (default: {_REPORT})")
    add("--minutes", type=float, help=f"the longest that --full may take (default: {_MINUTES})")


def run(args: argparse.Namespace) -> int:
    report, minutes = getattr(args, "json", None), getattr(args, "minutes", None)
    if not getattr(args, "full", False):
        if report is not None or minutes is not None:
            raise InputError("--json and --minutes belong to --full.")
        from openfold.benchmarks.doctor import examine

        return 0 if examine() else 1
    if minutes is not None and not 0 < minutes <= 24 * 60:
        raise InputError(f"--minutes is {minutes:g}; it must be above 0, and at most a day.")
    from openfold.benchmarks.checkup.run import examine_fully

    return 0 if examine_fully(report or _REPORT, minutes or _MINUTES) else 1
