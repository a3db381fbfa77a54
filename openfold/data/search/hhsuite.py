"""HHblits and HHsearch through their programs, with AlphaFold's settings (supplement 1.2.2)."""

import os
import shutil
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from openfold.data.search.programs import run_program
from openfold.data.search.rows import Row, read_a3m, write_a3m
from openfold.errors import InputError

# Debian keeps cstranslate off the PATH.
_DEBIAN_CSTRANSLATE = "/usr/libexec/hhsuite/cstranslate-plain"


def check_database(prefix: Path, flag: str) -> None:
    if not Path(f"{prefix}_cs219.ffindex").is_file():
        raise InputError(
            f"{flag}: {prefix} is not an HH-suite database. Give the prefix that its files share, "
            "such as pdb70/pdb70 for pdb70/pdb70_cs219.ffindex."
        )


def hhblits(
    program: str, query: Row, databases: Sequence[Path], limit: int, cpus: int, scratch: Path
) -> list[Row]:
    """The first `limit` hits of three rounds of HHblits."""
    source, result = scratch / "query.a3m", scratch / "hits.a3m"
    write_a3m(source, [query])
    run_program(
        program, "-i", source, "-oa3m", result, "-o", os.devnull, "-cpu", cpus,
        "-n", 3, "-e", 0.001, "-maxseq", 1_000_000, "-realign_max", 100_000,
        "-maxfilt", 100_000, "-min_prefilter_hits", 1000,
        *(argument for database in databases for argument in ("-d", database.absolute())),
    )  # fmt: skip
    sequences = (row for row in read_a3m(result) if not row.name.startswith(("ss_", "sa_")))
    return list(islice(sequences, 1, limit + 1))


def hhsearch(program: str, msa: Sequence[Row], database: Path, cpus: int, scratch: Path) -> str:
    """The hhr text of an MSA's template hits."""
    source, result = scratch / "query.a3m", scratch / "hits.hhr"
    write_a3m(source, msa)
    run_program(
        program, "-i", source, "-o", result, "-d", database.absolute(),
        "-cpu", cpus, "-maxseq", 1_000_000,
    )  # fmt: skip
    return result.read_text(errors="replace")


def write_database(prefix: Path, alignments: Mapping[str, Sequence[Row]]) -> None:
    """Make an HH-suite database of MSAs. A template's first row is named `<ID>_<chain>`."""
    cstranslate = shutil.which("cstranslate") or shutil.which(_DEBIAN_CSTRANSLATE)
    if cstranslate is None:
        raise InputError("Cannot run 'cstranslate', which is part of hhsuite.")
    with open(f"{prefix}_a3m.ffdata", "wb") as data, open(f"{prefix}_a3m.ffindex", "w") as index:
        for name in sorted(alignments):
            entry = "".join(f">{row.name}\n{row.aligned}\n" for row in alignments[name]) + "\0"
            index.write(f"{name}\t{data.tell()}\t{len(entry.encode())}\n")
            data.write(entry.encode())
    run_program(
        cstranslate, "-f", "-x", 0.3, "-c", 4, "-I", "a3m",
        "-i", f"{prefix}_a3m", "-o", f"{prefix}_cs219",
    )  # fmt: skip
