"""Fill the feature cache, and write OpenFold's cache files and alignment database."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from openfold.cli.flags.common import config_from, positive_int
from openfold.cli.flags.data import add_data_tool_arguments, sources_from
from openfold.errors import InputError

_DEFAULT_SHARDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = add_data_tool_arguments(parser, "what to prepare")
    group.add_argument(
        "--cache_json_dir",
        type=Path,
        metavar="DIR",
        help="write chain_data_cache.json and mmcif_cache.json here",
    )
    group.add_argument(
        "--alignment_db_dir",
        type=Path,
        metavar="DIR",
        help="pack the training set's alignments into a database here",
    )
    group.add_argument(
        "--shards",
        type=positive_int,
        metavar="N",
        help=f"files of the database (default: {_DEFAULT_SHARDS})",
    )
    group.add_argument(
        "--skip_features", action="store_true", help="leave the feature cache unfilled"
    )


def run(args: argparse.Namespace) -> int:
    from openfold.data.prepare import prepare_sets

    config, sources = config_from(args, train=True), sources_from(args)
    _check_flags(args, sources.train.cache_dir)
    flags = prepare_sets(
        sources,
        config,
        args.workers,
        cache_json_dir=args.cache_json_dir,
        alignment_db_dir=args.alignment_db_dir,
        shards=args.shards or _DEFAULT_SHARDS,
        skip_features=args.skip_features,
    )
    print("Train with:", shlex.join(str(word) for pair in flags.items() for word in pair))
    return 0


def _check_flags(args: argparse.Namespace, cache_dir: Path | None) -> None:
    if args.shards and not args.alignment_db_dir:
        raise InputError("--shards needs --alignment_db_dir.")
    if args.alignment_db_dir and str(args.train_alignment_dir).lower() == "none":
        raise InputError("--alignment_db_dir has nothing to pack, since the alignments are none.")
    if args.skip_features and not (args.cache_json_dir or args.alignment_db_dir):
        raise InputError("--skip_features needs --cache_json_dir or --alignment_db_dir.")
    if cache_dir is None and not args.skip_features:
        raise InputError("--feature_cache_dir none leaves no cache to fill; add --skip_features.")
