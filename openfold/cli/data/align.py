"""`openfold align`: turn FASTA or structure files into alignment folders."""

import argparse
import logging
import os
from pathlib import Path

from openfold.cli.flags.common import positive_int
from openfold.cli.flags.search import add_search_arguments, search_options_from
from openfold.data.search.shards import choose_shard
from openfold.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a FASTA, mmCIF or PDB file, or a folder of them")
    parser.add_argument(
        "output_dir", type=Path, help="gets a folder per chain; run again to resume"
    )
    add_search_arguments(parser)
    group = parser.add_argument_group("splitting the work (a SLURM array needs neither flag)")
    group.add_argument("--num_shards", type=positive_int, metavar="N", help="number of jobs")
    group.add_argument("--shard_index", type=int, metavar="I", help="this job, from 0 to N - 1")


def run(args: argparse.Namespace) -> int:
    from openfold.data.search.inputs import read_inputs
    from openfold.data.search.pipeline import align_chains
    from openfold.data.search.steps import plan_steps

    options = search_options_from(args)
    index, count = choose_shard(args.shard_index, args.num_shards, os.environ)
    plan_steps(options)  # A wrong database path should not wait for a large folder to be read.
    chains, complexes, failures = read_inputs(args.input)
    for failure in failures:
        logger.warning("%s", failure)
    names = align_chains(chains, args.output_dir, options, index, count, complexes)
    shard = f" (shard {index} of {count})" if count > 1 else ""
    print(f"The alignments of {len(names)} chain(s) are in {args.output_dir}{shard}.")
    if failures:
        raise InputError(f"{len(failures)} input(s) were left out; see the warnings above.")
    return 0
