"""`openfold download`: fetch training data, weights and search databases."""

import argparse
import datetime
import tempfile
from pathlib import Path

from openfold.cli.flags.common import iso_date, positive_int
from openfold.errors import InputError

_CAMEO_PERIODS = ("1-week", "1-month", "3-months", "6-months", "1-year")
_CAMEO_DEFAULTS = {
    "cameo_targets": None,
    "cameo_period": "3-months",
    "cameo_end_date": datetime.date(2022, 1, 16),
    "cameo_max_seqlen": 700,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("download_dir", type=Path, help="run again to resume or to add parts")
    what = parser.add_argument_group("what to fetch")
    what.add_argument(
        "--parts",
        nargs="+",
        default=["training"],
        metavar="NAME",
        help="training (the default), weights, databases, reduced_databases, or single parts "
        "such as cameo, params, distillation and uniref90; docs/downloads.md lists them",
    )
    what.add_argument(
        "--chains",
        type=Path,
        metavar="FILE",
        help="only these training chains (1abc_A) or entries (1abc), one per line",
    )
    what.add_argument(
        "--dry-run", "--dry_run", action="store_true", help="list the sizes and write nothing"
    )
    cameo = parser.add_argument_group("CAMEO validation set")
    cameo.add_argument(
        "--cameo_targets",
        type=Path,
        metavar="FILE",
        help="your own validation chains (1abc_A) or entries (1abc), in place of a period's",
    )
    cameo.add_argument("--cameo_period", choices=_CAMEO_PERIODS, help="default: %(default)s")
    cameo.add_argument(
        "--cameo_end_date",
        type=iso_date,
        metavar="YYYY-MM-DD",
        help="default: %(default)s",
    )
    cameo.add_argument(
        "--cameo_max_seqlen",
        type=lambda text: None if text == "-1" else positive_int(text),
        metavar="N",
        help="leave out longer targets; -1 keeps all (default: %(default)s)",
    )
    parser.set_defaults(**_CAMEO_DEFAULTS)
    network = parser.add_argument_group("network and disk")
    network.add_argument(
        "--mirror",
        action="append",
        default=[],
        metavar="[NAME=]URL",
        help="replace the base URL of one source, or of all with URL/NAME; repeat for fallbacks",
    )
    network.add_argument(
        "--workers",
        type=positive_int,
        default=8,
        metavar="N",
        help="transfers at once (default: 8)",
    )
    network.add_argument(
        "--retries", type=positive_int, metavar="N", help="retries for each file (default: 6)"
    )
    network.add_argument(
        "--skip_space_check", action="store_true", help="start even if the disk looks too small"
    )


def run(args: argparse.Namespace) -> int:
    from openfold.data.download import runner
    from openfold.data.download.cameo_list import read_target_list
    from openfold.data.download.client import DEFAULT_RETRIES, Client
    from openfold.data.download.closing import describe_failures, print_next_steps
    from openfold.data.download.items import Request
    from openfold.data.download.mirrors import Mirrors
    from openfold.data.download.openproteinset import read_chain_list
    from openfold.data.download.parts import select_parts

    root = args.download_dir.absolute()
    chains = read_chain_list(args.chains) if args.chains else None
    parts = select_parts(args.parts, by_chain=bool(chains))
    given = [flag for flag, default in _CAMEO_DEFAULTS.items() if getattr(args, flag) != default]
    if given and "cameo" not in parts:
        raise InputError(f"--{given[0]} needs the part cameo; add it to --parts.")
    if args.cameo_targets and {"cameo_period", "cameo_end_date"}.intersection(given):
        raise InputError("--cameo_targets replaces --cameo_period and --cameo_end_date; give one.")
    targets = read_target_list(args.cameo_targets) if args.cameo_targets else None
    with tempfile.TemporaryDirectory() as scratch:
        request = Request(
            root=root,
            plan_dir=Path(scratch) if args.dry_run else root,
            mirrors=Mirrors(args.mirror),
            client=Client(args.retries or DEFAULT_RETRIES),
            workers=args.workers,
            chains=chains,
            cameo_period=args.cameo_period,
            cameo_end_date=args.cameo_end_date,
            cameo_max_length=args.cameo_max_seqlen,
            cameo_targets=targets,
        )
        action = runner.preview if args.dry_run else runner.download
        failures = action(request, parts, not args.skip_space_check)
    if not args.dry_run:
        print_next_steps(root, is_complete=not failures)
    if failures:
        raise InputError(describe_failures(failures))
    return 0
