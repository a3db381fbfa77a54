"""Fill the feature cache, and write OpenFold's cache files and alignment database."""

from __future__ import annotations

import argparse
import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from openfold.cli.data_options import add_data_tool_arguments, sources_from
from openfold.cli.options import config_from, positive_int
from openfold.errors import InputError

if TYPE_CHECKING:
    from openfold.data.store import ChainStore

logger = logging.getLogger(__name__)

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
    from openfold.data.catalog.build import build_catalog
    from openfold.data.prepare import pack_alignments, write_cache_jsons
    from openfold.data.store import ChainStore

    config, sources = config_from(args, train=True), sources_from(args)
    _check_flags(args, sources.train.cache_dir)
    flags: dict[str, Path] = {}
    for source in sources.given():
        catalog = build_catalog(source, config, args.workers)
        print(catalog.summary(), flush=True)
        if args.cache_json_dir:
            flags |= write_cache_jsons(source, catalog, args.cache_json_dir, args.workers)
        # The feature cache is keyed by the files that training will read.
        if dates := flags.get("--template_release_dates_cache_path"):
            source = replace(source, release_dates_path=dates)
        if args.alignment_db_dir and source.kind == "train":
            index = pack_alignments(catalog, args.alignment_db_dir, args.shards or _DEFAULT_SHARDS)
            print(f"  packed its alignments: train with {index.parent} as the alignment folder")
            flags["--alignment_index_path"] = index
            source = replace(source, alignment_dir=index.parent, alignment_index_path=index)
            catalog = build_catalog(source, config, args.workers)
        if not args.skip_features and source.cache_dir:
            _fill(ChainStore(source, catalog, config), args.workers)
            flags["--feature_cache_dir"] = source.cache_dir
    print("Train with:", shlex.join(str(word) for pair in flags.items() for word in pair))
    return 0


def _check_flags(args: argparse.Namespace, cache_dir: Path | None) -> None:
    if args.shards and not args.alignment_db_dir:
        raise InputError("--shards needs --alignment_db_dir.")
    if args.skip_features and not (args.cache_json_dir or args.alignment_db_dir):
        raise InputError("--skip_features needs --cache_json_dir or --alignment_db_dir.")
    if cache_dir is None and not args.skip_features:
        raise InputError("--feature_cache_dir none leaves no cache to fill; add --skip_features.")


def _fill(store: ChainStore, workers: int) -> None:
    from openfold.data.survey import survey

    reports = survey(store, workers, needs_cache=True)
    failed = [report for report in reports if report.error]
    for report in failed:
        logger.warning("%s will be skipped: %s", report.name, report.error)
    if len(failed) == len(reports):
        raise InputError(f"No chain of the {store.source.kind} set can be loaded.")
    print(f"  cached {len(reports) - len(failed):,} chain(s); {len(failed):,} cannot be loaded")
