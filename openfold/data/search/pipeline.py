"""Fill one alignment folder per chain, searching each distinct sequence once."""

import logging
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse, islice
from pathlib import Path

from openfold.data.download.transfer import link_or_copy
from openfold.data.search.options import SearchOptions
from openfold.data.search.pairing import Complex, is_pairing, pair_complex
from openfold.data.search.programs import QueryError
from openfold.data.search.rows import read_a3m
from openfold.data.search.steps import DEFAULT_MAX_HITS, Query, Step, plan_steps
from openfold.errors import InputError

__all__ = ["Complex", "SearchOptions", "align_chains"]

logger = logging.getLogger(__name__)

# Queries that share one pass over a database; an interrupted run loses at most this many.
QUERIES_PER_PASS = 16
MAX_RESIDUES = 50_000  # Titin has 36,000.
_FOLDER_NAME = re.compile(r"[^./\0][^/\0]*")
_MAX_NAME_BYTES = 255
_FAILURES_SHOWN = 10
_GIVING_UP = "With so many in a row the sequences are hardly the cause, so the run stops here."

_Folders = dict[str, list[Path]]  # For each sequence, the folders of the chains that have it.


def align_chains(
    chains: Iterable[tuple[str, str]],
    output_dir: str | Path,
    options: SearchOptions,
    shard_index: int = 0,
    num_shards: int = 1,
    complexes: Iterable[Complex] = (),
) -> list[str]:
    """Write `output_dir/<name>/` for each (name, sequence), and return this shard's names.

    Files that exist are kept, so a second call resumes the first or adds a database to it. A
    ColabFold server also pairs the `complexes`. Searches that fail are raised after the rest.
    """
    steps = plan_steps(options)
    groups = list(_names_by_sequence(chains).items())[shard_index::num_shards]
    folders = {sequence: [Path(output_dir, name) for name in names] for sequence, names in groups}
    for sequence, twins in folders.items():
        for folder in twins:
            _check_folder(folder, sequence)
    to_pair = sorted(complexes) if options.pairs_on_server else []
    for each in to_pair:
        for name in each.folders:
            _check_name(name)
    failures: dict[str, str] = {}
    try:
        if options.scratch_dir:
            options.scratch_dir.mkdir(parents=True, exist_ok=True)
        _search(steps, folders, options.scratch_dir, failures)
        _pair(to_pair[shard_index::num_shards], Path(output_dir), options, failures)
    except OSError as error:
        raise InputError(f"The search stopped, and the next run will resume it: {error}") from error
    if failures:
        raise InputError(_describe(failures, "The other alignments are finished."))
    return [name for _, names in groups for name in names]


def _search(
    steps: dict[str, Step], folders: _Folders, scratch_dir: Path | None, failures: dict[str, str]
) -> None:
    sequences = list(folders)
    for start in range(0, len(sequences), QUERIES_PER_PASS):
        batch = {s: folders[s] for s in sequences[start : start + QUERIES_PER_PASS]}
        done = start + len(batch)
        for file_name, step in steps.items():
            failed = _run_step(step, file_name, batch, scratch_dir)
            for sequence, cause in failed.items():
                # Its later steps wait too, or its templates would come from a poorer MSA.
                failures[f"{file_name} of {batch.pop(sequence)[0].name}"] = cause
            if len(failed) == QUERIES_PER_PASS:
                raise InputError(_describe(failures, _GIVING_UP))
        logger.info("Searched for %d of %d distinct sequences", done, len(sequences))


def _pair(
    complexes: list[Complex], output_dir: Path, options: SearchOptions, failures: dict[str, str]
) -> None:
    in_a_row = 0
    for each in complexes:
        try:
            with _scratch(options.scratch_dir) as scratch:
                limit = options.max_hits or DEFAULT_MAX_HITS
                pair_complex(each, output_dir, str(options.msa_server_url), limit, scratch)
            in_a_row = 0
        except QueryError as error:
            failures[f"the pairing of {each.name}"] = f"{error} (--skip_pairing does without it)"
            in_a_row += 1
            if in_a_row == QUERIES_PER_PASS:
                raise InputError(_describe(failures, _GIVING_UP)) from error


def _describe(failures: dict[str, str], outlook: str) -> str:
    lines = [f"{what}: {cause}" for what, cause in islice(failures.items(), _FAILURES_SHOWN)]
    if len(failures) > len(lines):
        lines.append(f"and {len(failures) - len(lines)} more")
    listed = "\n  ".join([f"{len(failures)} search(es) failed:", *lines])
    return f"{listed}\n{outlook} The same command tries again."


@contextmanager
def _scratch(parent: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="openfold-", dir=parent) as folder:
        yield Path(folder).absolute()


def _check_name(name: str) -> None:
    if not _FOLDER_NAME.fullmatch(name) or len(os.fsencode(name)) > _MAX_NAME_BYTES:
        raise InputError(
            f"{name!r} cannot name a folder: it needs 1 to {_MAX_NAME_BYTES} bytes, no slash, and "
            "no dot at its start."
        )


def _names_by_sequence(chains: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Sorted by name, so that every shard sees the same order."""
    sequences: dict[str, str] = {}
    for name, sequence in chains:
        _check_name(name)
        if len(sequence) > MAX_RESIDUES:
            raise InputError(
                f"{name} has {len(sequence):,} residues; a search takes up to {MAX_RESIDUES:,}."
            )
        if not re.fullmatch("[A-Z]+", sequence):
            raise InputError(f"The sequence of {name} must consist of the capital letters A to Z.")
        if sequences.setdefault(name, sequence) != sequence:
            raise InputError(f"Two different sequences are named {name}; rename one of them.")
    groups: dict[str, list[str]] = {}
    for name in sorted(sequences):
        groups.setdefault(sequences[name], []).append(name)
    return groups


def _check_folder(folder: Path, sequence: str) -> None:
    """Resuming must not pass off the alignments of an edited sequence as current."""
    for path in filterfalse(is_pairing, folder.glob("*.a3m")):
        first = next(read_a3m(path), None)
        if first is None or first.aligned != sequence:
            raise InputError(
                f"{path} is not an alignment of the sequence named {folder.name}. "
                "Remove that folder, or give the sequence another name."
            )


def _run_step(
    step: Step, file_name: str, batch: _Folders, scratch_dir: Path | None
) -> dict[str, str]:
    """Returns the cause for each sequence whose search failed."""
    queries = [
        Query(sequence, twins[0])
        for sequence, twins in batch.items()
        if not any((folder / file_name).exists() for folder in twins)
    ]
    if queries:
        logger.info("Searching for %s of %d sequence(s)", file_name, len(queries))
    failed = _run_queries(step, file_name, queries, scratch_dir)
    for sequence, twins in batch.items():
        if sequence not in failed:
            paths = [folder / file_name for folder in twins]
            source = next(path for path in paths if path.exists())
            for path in paths:
                if not path.exists():
                    link_or_copy(source, path)
    return failed


def _run_queries(
    step: Step, file_name: str, queries: list[Query], scratch_dir: Path | None
) -> dict[str, str]:
    """A search that fails is repeated in halves, until the sequences that fail it are alone."""
    if not queries:
        return {}
    try:
        with _scratch(scratch_dir) as scratch:
            step(queries, file_name, scratch)
        return {}
    except QueryError as error:
        cause = str(error)
    left = [query for query in queries if not (query.folder / file_name).exists()]
    if len(left) == 1:
        logger.warning("No %s for %s: %s", file_name, left[0].folder.name, cause)
        return {left[0].sequence: cause}
    first, second = left[: len(left) // 2], left[len(left) // 2 :]
    failed = _run_queries(step, file_name, first, scratch_dir)
    return failed | _run_queries(step, file_name, second, scratch_dir)
