"""Runs a training command, and retries it from its last checkpoint after a crash."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from openfold.cli.models import train
from openfold.notices import show_notices, with_times
from openfold.training.planning.example import output_folder
from openfold.training.ranks.retries import run_with_retries

_SCRIPT = "train_openfold.py"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m openfold.cli.supervise", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--retries", type=int, default=3, metavar="N", help="the most, in one job (default: 3)")
    add("--output_dir", type=Path, help=f"the run's folder, if the script is not {_SCRIPT}")
    add("command", nargs=argparse.REMAINDER, help=f"such as: srun python {_SCRIPT} ARGUMENTS")
    args = parser.parse_args(argv)
    if args.retries < 0:
        parser.error(f"--retries is {args.retries}; it must be 0 or more")
    if not args.command:
        parser.error("give the command to run")
    run_dir = args.output_dir or _folder_of(args.command)
    if run_dir is None:
        parser.error(f"the command gives {_SCRIPT} no output folder; name it with --output_dir")
    show_notices()
    try:
        with with_times():
            return run_with_retries(args.command, run_dir, args.retries)
    except OSError as error:
        parser.error(f"cannot run {args.command[0]}: {error.strerror}")


def _folder_of(command: Sequence[str]) -> Path | None:
    """A flag that the script would refuse is refused here, once and before any rank starts."""
    names = [Path(word).name for word in command]
    if _SCRIPT not in names:
        return None
    parser = argparse.ArgumentParser(prog=_SCRIPT, allow_abbrev=False)
    train.add_arguments(parser)
    args = parser.parse_args(command[names.index(_SCRIPT) + 1 :])
    return output_folder(resuming=True) if args.example else args.output_dir


if __name__ == "__main__":
    sys.exit(main())
