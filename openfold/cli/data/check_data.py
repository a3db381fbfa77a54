"""Audit a data set before a job is queued."""

from __future__ import annotations

import argparse
from pathlib import Path

from openfold.cli.flags.common import config_from
from openfold.cli.flags.data import add_data_tool_arguments, sources_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = add_data_tool_arguments(parser, "audit")
    group.add_argument("--quick", action="store_true", help="open no alignment or template")
    group.add_argument("--output", type=Path, metavar="PATH", help="write every finding as JSON")


def run(args: argparse.Namespace) -> int:
    from openfold.data.checkup import check_data

    config = config_from(args, train=True)
    check_data(sources_from(args), config, args.workers, quick=args.quick, output=args.output)
    return 0
