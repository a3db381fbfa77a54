"""Fill one alignment folder per chain, searching each distinct sequence once."""

import logging
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from openfold.data.download.transfer import link_or_copy
from openfold.data.search.options import SearchOptions
from openfold.data.search.rows import read_a3m
from openfold.data.search.steps import Query, Step, plan_steps
from openfold.errors import InputError

__all__ = ["SearchOptions", "align_chains"]

logger = logging.getLogger(__name__)

# Queries that share one pass over a database; an interrupted run loses at most this many.
QUERIES_PER_PASS = 16
_FOLDER_NAME = re.compile(r"\w[\w.+-]{0,199}")


def align_chains(
    chains: Iterable[tuple[str, str]],
    output_dir: str | Path,
    options: SearchOptions,
    shard_index: int = 0,
    num_shards: int = 1,
) -> list[str]:
    """Write `output_dir/<name>/` for each (name, sequence), and return this shard's names.

    Files that exist are kept, so a second call resumes the first or adds a database to it.
    """
    steps = plan_steps(options)
    groups = list(_names_by_sequence(chains).items())[shard_index::num_shards]
    folders = {sequence: [Path(output_dir, name) for name in names] for sequence, names in groups}
    for sequence, twins in folders.items():
        for folder in twins:
            _check_folder(folder, sequence)
    sequences = list(folders)
    try:
        if options.scratch_dir:
            options.scratch_dir.mkdir(parents=True, exist_ok=True)
        for start in range(0, len(sequences), QUERIES_PER_PASS):
            batch = {s: folders[s] for s in sequences[start : start + QUERIES_PER_PASS]}
            for file_name, step in steps.items():
                _run_step(step, file_name, batch, options.scratch_dir)
            logger.info("Aligned %d of %d distinct sequences", start + len(batch), len(sequences))
    except OSError as error:
        raise InputError(f"The search stopped, and the next run will resume it: {error}") from error
    return [name for _, names in groups for name in names]


def _names_by_sequence(chains: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Sorted by name, so that every shard sees the same order."""
    sequences: dict[str, str] = {}
    for name, sequence in chains:
        if not _FOLDER_NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot name a folder; use letters, digits and _.+- only.")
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
    for path in folder.glob("*.a3m"):
        first = next(read_a3m(path), None)
        if first is None or first.aligned != sequence:
            raise InputError(
                f"{path} is not an alignment of the sequence named {folder.name}. "
                "Remove that folder, or give the sequence another name."
            )


def _run_step(
    step: Step, file_name: str, batch: dict[str, list[Path]], scratch_dir: Path | None
) -> None:
    queries = [
        Query(sequence, twins[0])
        for sequence, twins in batch.items()
        if not any((folder / file_name).exists() for folder in twins)
    ]
    if queries:
        logger.info("Searching for %s of %d sequence(s)", file_name, len(queries))
        with tempfile.TemporaryDirectory(prefix="openfold-", dir=scratch_dir) as scratch:
            step(queries, file_name, Path(scratch).absolute())
    for twins in batch.values():
        paths = [folder / file_name for folder in twins]
        source = next(path for path in paths if path.exists())
        for path in paths:
            if not path.exists():
                link_or_copy(source, path)
