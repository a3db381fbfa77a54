"""The server's pairing of a complex, kept as ColabFold keeps it: with the chains side by side."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from openfold.data.download.transfer import link_or_copy
from openfold.data.search import server
from openfold.data.search.programs import QueryError
from openfold.data.search.rows import Row, read_a3m, write_a3m

logger = logging.getLogger(__name__)

MAX_PAIRED_SEQUENCES = 32
# The first sorts before the second, and so wins where a target's chains come from a structure.
_TARGET_FILE = "colabfold_complex.a3m"
_STRUCTURE_FILE = "colabfold_entry.a3m"


@dataclass(frozen=True, order=True)
class Complex:
    """Distinct sequences that are paired together, and the folders that get the result."""

    name: str
    sequences: tuple[str, ...]
    folders: tuple[str, ...]
    file_name: str

    @classmethod
    def of_target(cls, name: str, chains: Sequence[tuple[str, str]]) -> "Complex":
        """A chain may be in several targets, so each one's pairing has a folder of its own."""
        return cls(name, _distinct(chains), (name,), _TARGET_FILE)

    @classmethod
    def of_structure(cls, entry: str, chains: Sequence[tuple[str, str]]) -> "Complex":
        """Training reads only the folders of chains, and each of those is in one entry."""
        return cls(entry, _distinct(chains), tuple(name for name, _ in chains), _STRUCTURE_FILE)


def _distinct(chains: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(sequence for _, sequence in chains))


def is_pairing(path: Path) -> bool:
    return path.name in (_TARGET_FILE, _STRUCTURE_FILE)


def pair_complex(each: Complex, output_dir: Path, url: str, limit: int, scratch: Path) -> None:
    """Write the pairing unless it is there. Copies of one sequence need none."""
    if len(each.sequences) < 2:
        return
    if len(each.sequences) > MAX_PAIRED_SEQUENCES:
        logger.warning(
            "%s is not paired: it has %d different sequences, and the limit for a complex is %d.",
            *(each.name, len(each.sequences), MAX_PAIRED_SEQUENCES),
        )
        return
    paths = [output_dir / folder / each.file_name for folder in each.folders]
    if each.file_name == _TARGET_FILE and paths[0].with_name(server.HITS_FILE).exists():
        raise QueryError(f"{paths[0].parent} belongs to a chain of that name; rename one of them.")
    query = Row("query", "".join(each.sequences))
    stale = [path for path in paths if not path.exists() or next(read_a3m(path), None) != query]
    source = next((path for path in paths if path not in stale), None)
    if source is None:
        rows = [_side_by_side(hits) for hits in server.pair(url, each.sequences, limit, scratch)]
        if not rows:
            logger.warning("The server found no rows to pair for %s.", each.name)
        lengths = ",".join(str(len(sequence)) for sequence in each.sequences)
        copies = ",".join("1" * len(each.sequences))
        source = stale.pop()
        write_a3m(source, [query, *rows], preamble=f"#{lengths}\t{copies}\n")
    for path in stale:
        link_or_copy(source, path)


def _side_by_side(hits: Sequence[Row]) -> Row:
    first, *others = (hit.name for hit in hits)
    return Row(first, "".join(hit.aligned for hit in hits), " ".join(others))
