"""MMseqs2 through its program, on a FASTA file or on one of its own databases."""

from collections.abc import Sequence
from pathlib import Path

from openfold.data.search.programs import run_program
from openfold.data.search.rows import Row, row_from_pairwise, write_a3m
from openfold.errors import InputError

_COLUMNS = "query,qstart,qaln,taln,tstart,tend,theader"


def _is_database(prefix: Path | str) -> bool:
    return Path(f"{prefix}.dbtype").is_file()


def check_database(path: Path) -> None:
    if not path.is_file() and not _is_database(path):
        raise InputError(
            f"--mmseqs_database_path: {path} is neither a FASTA file nor an MMseqs2 database."
        )


def search(
    program: str, sequences: Sequence[str], database: Path, limit: int, cpus: int, scratch: Path
) -> list[list[Row]]:
    """Each sequence's best `limit` hits after three rounds, with ColabFold's E-value."""
    queries, hits, table = scratch / "queries", scratch / "hits", scratch / "hits.tsv"
    threads = ("--threads", cpus)
    targets = database.absolute()
    write_a3m(scratch / "queries.fasta", [Row(str(i), s) for i, s in enumerate(sequences)])
    run_program(program, "createdb", scratch / "queries.fasta", queries, "--dbtype", 1)
    if not _is_database(database):
        run_program(program, "createdb", targets, scratch / "targets", "--dbtype", 1)
        targets = scratch / "targets"
    run_program(
        program, "search", queries, targets, hits, scratch / "work", *threads,
        "-a", "-e", 0.1, "--num-iterations", 3, "--max-seqs", limit,
    )  # fmt: skip
    if _is_database(f"{targets}_aln"):
        # ColabFold's databases are searched by cluster; the members are aligned afterwards.
        members, expanded = Path(f"{targets}_seq"), scratch / "expanded"
        run_program(
            program, "expandaln", queries, members, hits, f"{targets}_aln", expanded, *threads,
            "--expansion-mode", 0, "-e", "inf",
        )  # fmt: skip
        targets, hits = members, scratch / "realigned"
        run_program(program, "align", queries, members, expanded, hits, *threads, "-a", "-e", 10)
    run_program(
        program, "convertalis", queries, targets, hits, table, *threads, "--format-output", _COLUMNS
    )
    return _read_table(table, sequences, limit)


def _read_table(table: Path, sequences: Sequence[str], limit: int) -> list[list[Row]]:
    rows: list[list[Row]] = [[] for _ in sequences]
    with open(table, errors="replace") as lines:
        for line in lines:
            number, start, query, target, first, last, header = line.rstrip("\n").split("\t", 6)
            name, _, description = header.strip().partition(" ")
            index = int(number)
            if len(rows[index]) < limit:
                aligned = row_from_pairwise(query, target, int(start) - 1, len(sequences[index]))
                rows[index].append(Row(f"{name}/{first}-{last}", aligned, description))
    return rows
