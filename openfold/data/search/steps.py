"""The searches that a set of options asks for, each with the file that it writes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from openfold.data.download.client import base_url
from openfold.data.search import hhsuite, hmmer, mmseqs, server
from openfold.data.search.options import SearchOptions
from openfold.data.search.pairing import is_pairing
from openfold.data.search.programs import QueryError, find_program
from openfold.data.search.rows import Row, read_a3m, write_a3m, write_stockholm
from openfold.errors import InputError
from openfold.files import atomic_write

DEFAULT_MAX_HITS = 10_000
_MOST_HITS = 10_000_000
# Database: the file that jackhmmer's hits go to, and AlphaFold's cap on them.
_JACKHMMER_SEARCHES = {
    "uniref90": ("uniref90_hits.a3m", DEFAULT_MAX_HITS),
    "mgnify": ("mgnify_hits.a3m", 5_000),
    "small_bfd": ("small_bfd_hits.a3m", DEFAULT_MAX_HITS),
    "uniprot": ("uniprot_hits.sto", 50_000),
}


@dataclass(frozen=True)
class Query:
    """A distinct sequence and the folder that receives its alignments."""

    sequence: str
    folder: Path

    @property
    def row(self) -> Row:
        return Row("query", self.sequence)


# Called with the queries, the name of the file to write in each one's folder, and a scratch folder.
Step = Callable[[Sequence[Query], str, Path], None]


def plan_steps(options: SearchOptions) -> dict[str, Step]:
    """The searches by file name, MSAs first. Missing databases and programs are refused here."""
    if (options.max_hits or 0) > _MOST_HITS:
        raise InputError(f"--max_hits is over the limit of {_MOST_HITS:,}.")
    steps = _msa_steps(options)
    if options.pdb70_database_path:
        hhsuite.check_database(options.pdb70_database_path, "--pdb70_database_path")
        program = find_program(options.hhsearch_binary_path, "--hhsearch_binary_path", "hhsuite")
        steps["pdb70_hits.hhr"] = partial(_hhsearch, options, program, options.pdb70_database_path)
    if database := _fasta_database(options, "pdb_seqres"):
        steps["hmm_output.sto"] = partial(_hmmsearch, options, database)
    if not steps:
        raise InputError(
            "There is nothing to search. Name a database, such as --uniref90_database_path "
            "FILE.fasta, or a ColabFold server with --msa_server_url."
        )
    return steps


def _msa_steps(options: SearchOptions) -> dict[str, Step]:
    steps: dict[str, Step] = {}
    limit = options.max_hits or DEFAULT_MAX_HITS
    for name, (file_name, cap) in _JACKHMMER_SEARCHES.items():
        if database := _fasta_database(options, name):
            steps[file_name] = partial(_jackhmmer, options, database, options.max_hits or cap)
    profile_databases = []
    for name in ("bfd", "uniref30", "uniclust30"):
        if prefix := getattr(options, f"{name}_database_path"):
            hhsuite.check_database(prefix, f"--{name}_database_path")
            profile_databases.append(prefix)
    if profile_databases:
        program = find_program(options.hhblits_binary_path, "--hhblits_binary_path", "hhsuite")
        clusters = "uniclust" if options.uniclust30_database_path else "uniref"
        steps[f"bfd_{clusters}_hits.a3m"] = partial(
            _hhblits, options, program, profile_databases, limit
        )
    if database := options.mmseqs_database_path:
        mmseqs.check_database(database)
        program = find_program(options.mmseqs_binary_path, "--mmseqs_binary_path", "mmseqs2")
        steps["mmseqs_hits.a3m"] = partial(_mmseqs, options, program, database, limit)
    if options.msa_server_url:
        url = base_url(options.msa_server_url, "--msa_server_url")
        steps[server.HITS_FILE] = partial(_server, url, limit)
    return steps


def _fasta_database(options: SearchOptions, name: str) -> Path | None:
    path = getattr(options, f"{name}_database_path")
    if path is not None and not path.is_file():
        raise InputError(f"--{name}_database_path: there is no FASTA file at {path}.")
    return path


def _write_msas(queries: Sequence[Query], file_name: str, hits: Sequence[list[Row]]) -> None:
    for query, rows in zip(queries, hits, strict=True):
        if file_name.endswith(".sto"):
            write_stockholm(query.folder / file_name, [query.row, *rows], len(query.sequence))
        else:
            write_a3m(query.folder / file_name, [query.row, *rows])


def _template_msa(query: Query) -> list[Row]:
    """Templates are searched with the UniRef90 MSA, as in AlphaFold, or else the largest one."""
    paths = sorted(path for path in query.folder.glob("*.a3m") if not is_pairing(path))
    if not paths:
        return [query.row]
    path = max(paths, key=lambda path: (path.name == "uniref90_hits.a3m", path.stat().st_size))
    return list(islice(read_a3m(path), DEFAULT_MAX_HITS))


@contextmanager
def _failing_alone() -> Iterator[None]:
    """For a program that takes one query at a time."""
    try:
        yield
    except InputError as error:
        raise QueryError(str(error)) from error


def _jackhmmer(
    options: SearchOptions, database: Path, limit: int,
    queries: Sequence[Query], file_name: str, scratch: Path,
) -> None:  # fmt: skip
    profiles = [hmmer.sequence_profile(query.sequence) for query in queries]
    hits = hmmer.search(profiles, database, hmmer.JACKHMMER, limit, options.cpus)
    _write_msas(queries, file_name, hits)


def _hhblits(
    options: SearchOptions, program: str, databases: list[Path], limit: int,
    queries: Sequence[Query], file_name: str, scratch: Path,
) -> None:  # fmt: skip
    for query in queries:
        with _failing_alone():
            hits = hhsuite.hhblits(program, query.row, databases, limit, options.cpus, scratch)
        _write_msas([query], file_name, [hits])


def _mmseqs(
    options: SearchOptions, program: str, database: Path, limit: int,
    queries: Sequence[Query], file_name: str, scratch: Path,
) -> None:  # fmt: skip
    sequences = [query.sequence for query in queries]
    hits = mmseqs.search(program, sequences, database, limit, options.cpus, scratch)
    _write_msas(queries, file_name, hits)


def _server(url: str, limit: int, queries: Sequence[Query], file_name: str, scratch: Path) -> None:
    hits = server.search(url, [query.sequence for query in queries], limit, scratch)
    _write_msas(queries, file_name, hits)


def _hhsearch(
    options: SearchOptions, program: str, database: Path,
    queries: Sequence[Query], file_name: str, scratch: Path,
) -> None:  # fmt: skip
    for query in queries:
        with _failing_alone():
            text = hhsuite.hhsearch(program, _template_msa(query), database, options.cpus, scratch)
        with atomic_write(query.folder / file_name, "w") as stream:
            stream.write(text)


def _hmmsearch(
    options: SearchOptions, database: Path,
    queries: Sequence[Query], file_name: str, scratch: Path,
) -> None:  # fmt: skip
    profiles = [hmmer.alignment_profile(_template_msa(query), scratch) for query in queries]
    limit = options.max_hits or DEFAULT_MAX_HITS
    hits = hmmer.search(profiles, database, hmmer.HMMSEARCH, limit, options.cpus)
    for query, rows in zip(queries, hits, strict=True):
        write_stockholm(query.folder / file_name, rows, len(query.sequence))
