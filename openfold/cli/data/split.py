"""`openfold split`: lists for training and validation that share no homologue."""

from __future__ import annotations

import argparse
import shlex
from datetime import date
from pathlib import Path

from openfold.cli.flags.common import iso_date
from openfold.cli.flags.data import add_cache_argument, add_workers_argument, cache_dir_from
from openfold.data.sources import DataSource
from openfold.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("structures", type=Path, help="a folder of mmCIF or PDB files")
    parser.add_argument("output_dir", type=Path, help="gets train.txt, val.txt and clusters.txt")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier split")
    group = parser.add_argument_group("what validates")
    group.add_argument(
        "--max_identity",
        type=_identity,
        metavar="SHARE",
        help="the most that a validation chain shares with a training chain (default: 0.3)",
    )
    group.add_argument(
        "--val_size",
        type=_size,
        metavar="N",
        help="structures, or a share such as 0.2 (default: a tenth, at most 100; by date, all)",
    )
    group.add_argument(
        "--val_after",
        type=iso_date,
        metavar="DATE",
        help="train on releases up to this day, YYYY-MM-DD, and validate on later ones",
    )
    group.add_argument(
        "--date_only", action="store_true", help="with --val_after: do not limit the identity"
    )
    group.add_argument(
        "--allow_chance_matches",
        action="store_true",
        help="limit the identity of homologues only, so that peptides and short chains can train",
    )
    group.add_argument("--seed", type=int, default=0, help="another gives another split")
    group = parser.add_argument_group("large sets")
    add_workers_argument(group)
    add_cache_argument(group)
    group.add_argument(
        "--mmcif_data_cache_path",
        type=Path,
        metavar="PATH",
        help="mmcif_cache.json or chain_data_cache.json; saves reading every structure",
    )
    group.add_argument(
        "--mmseqs",
        default="auto",
        metavar="PROGRAM",
        help="MMseqs2, to help cluster, or 'none' (default: if installed, from 100,000 sequences)",
    )


def _number(text: str) -> float:
    """NaN for what is no number."""
    try:
        return float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        return float("nan")


def _identity(text: str) -> float:
    share = _number(text) / 100 if _number(text) > 1 and "%" not in text else _number(text)
    if not 0 < share < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share below 1, such as 0.3 or 30%")
    return share


def _size(text: str) -> float:
    size = _number(text)
    if not (0 < size < 1 or (size >= 1 and size.is_integer() and "%" not in text)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a count nor a share such as 0.2")
    return size


def run(args: argparse.Namespace) -> int:
    from openfold.data.identity import MAX_IDENTITY
    from openfold.data.splitting.choice import Rule
    from openfold.data.splitting.job import split_set

    if args.date_only and not args.val_after:
        raise InputError("--date_only needs --val_after DATE.")
    if args.date_only and args.allow_chance_matches:
        raise InputError("--allow_chance_matches cannot act: --date_only limits no identity.")
    if args.seed < 0:
        raise InputError(f"--seed is {args.seed}; it must be 0 or more.")
    rule = Rule(
        args.max_identity or MAX_IDENTITY,
        args.val_size,
        args.val_after,
        args.date_only,
        args.allow_chance_matches,
        args.seed,
    )
    source = DataSource(
        "validation",  # which no quality filter thins, so the lists serve any settings
        args.structures,
        None,
        mmcif_cache_path=args.mmcif_data_cache_path,
        cache_dir=cache_dir_from(args),
    )
    split_set(
        source, rule, args.output_dir, args.workers, mmseqs=args.mmseqs, overwrite=args.overwrite
    )
    print(_next_commands(args.structures, args.output_dir, args.val_after or date.today()))
    return 0


def _next_commands(structures: Path, folder: Path, latest_template: date) -> str:
    from openfold.data.splitting.job import CLUSTER_FILE, TRAIN_LIST, VAL_LIST

    def word(path: Path) -> str:
        return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))

    data, validation = word(structures), word(folder / VAL_LIST)
    return f"""
Next, fine-tune WEIGHTS and compare the result with them:
  openfold train {data} none none run {latest_template} --init_weights WEIGHTS \\
      --train_filter_path {word(folder / TRAIN_LIST)} --val_filter_path {validation} \\
      --cluster_file {word(folder / CLUSTER_FILE)}
  openfold evaluate --weights run/best.safetensors --baseline WEIGHTS \\
      --structures {data} --alignments none --targets {validation}
To use alignments, put the folder that `openfold align` fills for the first `none` of each."""
