"""The flags that name search databases and programs, shared by `align` and `predict`."""

import argparse
import logging
from dataclasses import fields
from pathlib import Path

from openfold.cli.flags.common import positive_int
from openfold.data.search.options import SearchOptions

logger = logging.getLogger(__name__)

_DATABASES = {
    "uniref90": "FASTA file, searched with jackhmmer (any protein FASTA will do)",
    "mgnify": "FASTA file, searched with jackhmmer",
    "small_bfd": "FASTA file, searched with jackhmmer",
    "uniprot": "FASTA file, searched with jackhmmer to pair the chains of complexes",
    "bfd": "HH-suite prefix, searched with HHblits",
    "uniref30": "HH-suite prefix, searched with HHblits",
    "uniclust30": "HH-suite prefix, searched with HHblits",
    "mmseqs": "MMseqs2 database or FASTA file, searched with MMseqs2",
    "pdb70": "HH-suite prefix, searched for templates with HHsearch",
    "pdb_seqres": "FASTA file, searched for templates with hmmsearch",
}
_REPLACED_PROGRAMS = {
    "jackhmmer": "pyhmmer",
    "hmmsearch": "pyhmmer",
    "hmmbuild": "pyhmmer",
    "kalign": "Biopython",
}


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    databases = parser.add_argument_group("databases (each one that is given is searched)")
    for name, text in _DATABASES.items():
        databases.add_argument(f"--{name}_database_path", type=Path, metavar="PATH", help=text)
    databases.add_argument(
        "--msa_server_url", metavar="URL", help="a ColabFold server; your sequences are sent to it"
    )
    search = parser.add_argument_group("searching")
    search.add_argument(
        "--skip_pairing",
        action="store_true",
        help="do not ask the ColabFold server to pair the chains of complexes",
    )
    search.add_argument(
        "--cpus",
        "--cpus_per_task",
        type=positive_int,
        default=SearchOptions.cpus,
        metavar="N",
        help="search threads (default: %(default)s)",
    )
    search.add_argument(
        "--max_hits",
        type=positive_int,
        metavar="N",
        help="hits kept from each search (default: 10,000; MGnify 5,000; UniProt 50,000)",
    )
    search.add_argument(
        "--scratch_dir", type=Path, metavar="DIR", help="for temporary files (default: $TMPDIR)"
    )
    for name in ("hhblits", "hhsearch", "mmseqs"):
        search.add_argument(
            f"--{name}_binary_path", default=name, metavar="PATH", help="default: found on PATH"
        )
    for name in _REPLACED_PROGRAMS:
        search.add_argument(f"--{name}_binary_path", help=argparse.SUPPRESS)


def search_options_from(args: argparse.Namespace) -> SearchOptions:
    for name, library in _REPLACED_PROGRAMS.items():
        if getattr(args, f"{name}_binary_path"):
            logger.warning("--%s_binary_path is not needed: %s does that work.", name, library)
    if args.skip_pairing and not args.msa_server_url:
        logger.warning("--skip_pairing has no effect without --msa_server_url.")
    values = {field.name: getattr(args, field.name) for field in fields(SearchOptions)}
    bfd = values["bfd_database_path"]
    # Upstream's commands give the reduced BFD, a FASTA file, under the flag of the full one.
    if bfd and bfd.is_file() and not values["small_bfd_database_path"]:
        values.update(bfd_database_path=None, small_bfd_database_path=bfd)
    return SearchOptions(**values)
