"""`openfold compare`: training runs side by side, on one page and in a printed table."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="the output folders of training runs"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("comparison.html"),
        metavar="FILE",
        help="the page to write (default: comparison.html)",
    )


def run(args: argparse.Namespace) -> int:
    from openfold.reports.comparison_page import compare_runs

    print(compare_runs(args.runs, args.output))
    print(f"\nThe curves are in {args.output}")
    return 0
