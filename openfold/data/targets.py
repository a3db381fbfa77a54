"""From FASTA files and tables to named prediction targets."""

import dataclasses
import hashlib
import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from openfold.data.readers.fasta import (
    MAX_CHAINS,
    MAX_RESIDUES,
    is_sequence_table,
    read_fasta,
    read_sequence_table,
)
from openfold.errors import InputError
from openfold.np.protein import PDB_CHAIN_IDS

logger = logging.getLogger(__name__)

FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fas", ".fsa", ".seq")
MAX_NAME_BYTES = 120  # Leaves room for a preset and suffixes in a file name's 255.
_TABLE_SUFFIXES = (".csv", ".tsv")
# The headers of ProteinMPNN's and LigandMPNN's designs, which differ only after the first word.
_DESIGN = re.compile(r"T=([\d.]+), sample=(\d+),|\S+, id=(\d+), T=")
_RCSB_COPIES = re.compile(r"\w+\|Chains ([^|]+)\|")
_NAMED_CHAIN = re.compile(r"(?:.*_)?([A-Z])")


@dataclasses.dataclass(frozen=True)
class Target:
    """One structure to predict. `name` and the chains' names are safe as file names."""

    name: str
    chains: tuple[tuple[str, str], ...]
    title: str

    @property
    def sequences(self) -> tuple[str, ...]:
        return tuple(sequence for _, sequence in self.chains)

    @property
    def length(self) -> int:
        return sum(map(len, self.sequences))


def safe_name(header: str) -> str:
    """A header up to its first white space, as one harmless path component; may be empty."""
    name = re.sub(r"[^\w.+-]", "_", "".join(header.split()[:1])).lstrip("._+-")
    encoded = name.encode()
    if len(encoded) <= MAX_NAME_BYTES:
        return name
    start = encoded[: MAX_NAME_BYTES - 9].decode(errors="ignore")
    return f"{start}_{hashlib.sha256(encoded).hexdigest()[:8]}"


def chain_letters(count: int) -> tuple[str, ...]:
    """A to Z, a to z, 0 to 9, then pairs of those, and so on."""
    widths = (itertools.product(PDB_CHAIN_IDS, repeat=width) for width in itertools.count(1))
    return tuple(itertools.islice(map("".join, itertools.chain.from_iterable(widths)), count))


def named_chains(name: str, sequence: str) -> tuple[tuple[str, str], ...]:
    """(name, sequence) of a record's chains: with `:` between them, <name>_A, <name>_B..."""
    sequences = sequence.split(":")
    names = [f"{name}_{letter}" for letter in chain_letters(len(sequences))]
    return tuple(zip(names if len(sequences) > 1 else [name], sequences, strict=True))


def chain_ids(names: Sequence[str]) -> tuple[str, ...]:
    """The ids that names such as `H` or `1a0q_L` give to a complex's chains, or else A, B..."""
    ids = tuple(match[1] for name in names if (match := _NAMED_CHAIN.fullmatch(name)))
    return ids if len(set(ids)) == len(names) > 1 else chain_letters(len(names))


def _records(path: Path) -> tuple[list[tuple[str, str]], bool]:
    is_table = is_sequence_table(path)
    return read_sequence_table(path) if is_table else read_fasta(path), is_table


def _read_file(path: Path, complexes: bool) -> list[Target]:
    records, is_table = _records(path)
    file_name = Path(path.name.removesuffix(".gz")).stem
    stem = safe_name(file_name.replace(" ", "_")) or "target"
    targets = []
    for number, (header, sequence) in enumerate(records, 1):
        # The reader gives a bare sequence its file's name as a header, spaces and all.
        is_whole = is_table or (header == file_name and len(records) == 1)
        name = _design_name(stem, header) or safe_name(
            header.replace(" ", "_") if is_whole else header
        )
        name = name or (f"{stem}_{number}" if len(records) > 1 else stem)
        targets.append(Target(name, named_chains(name, sequence), header or name))
        if complexes and (copies := _RCSB_COPIES.match(header)):
            logger.warning("%s stands for the copies %s, but is one chain here", name, copies[1])
    if len(targets) == 1 or is_table or any(_DESIGN.match(header) for header, _ in records):
        return targets
    if complexes and all(len(target.chains) == 1 for target in targets):
        name = safe_name("-".join(target.name for target in targets))
        return [Target(name, tuple(target.chains[0] for target in targets), name)]
    logger.info(
        "%s: each of its %d records is predicted alone (a complex takes multimer weights, or "
        "':' between its chains)",
        *(path, len(targets)),
    )
    return targets


def _design_name(stem: str, header: str) -> str | None:
    if not (match := _DESIGN.match(header)):
        return None
    temperature, sample, number = match.groups()
    return safe_name(f"{stem}_id{number}" if number else f"{stem}_T{temperature}_sample{sample}")


def _fasta_files(path: Path) -> list[Path]:
    """A folder's tables are read only if it has no FASTA file, beside which they are notes."""
    if not path.is_dir():
        return [path]
    names = {
        file: file.name.lower().removesuffix(".gz").removesuffix(".txt")
        for file in sorted(path.iterdir())
        if not file.name.startswith(".") and not file.is_dir()
    }
    files = [file for file, name in names.items() if name.endswith(FASTA_SUFFIXES)] or [
        file
        for file, name in names.items()
        if name.endswith(_TABLE_SUFFIXES) and is_sequence_table(file)
    ]
    if not files:
        raise InputError(f"{path} holds no file that ends in {', '.join(FASTA_SUFFIXES)}")
    return files


def check_readable(path: Path) -> None:
    """Refuse a file or folder without any target, which is known long before weights are read."""
    errors = []
    for file in _fasta_files(path):
        try:
            _records(file)
        except InputError as error:
            errors.append(str(error))
        else:
            return
    raise InputError("\n".join(errors))


def check_size(name: str, sequences: Sequence[str]) -> None:
    """The readers limit a record; this limits what is predicted together."""
    sizes = {"chains": (len(sequences), MAX_CHAINS)}
    sizes["residues"] = (sum(map(len, sequences)), MAX_RESIDUES)
    for unit, (size, limit) in sizes.items():
        if size > limit:
            raise InputError(f"{name[:60]} has {size:,} {unit}, over the limit of {limit:,}")


def read_targets(path: Path, complexes: bool) -> tuple[list[Target], dict[str, str]]:
    """The targets of a FASTA file or folder, shortest first, and why others are left out.

    With `complexes`, the records of one file are the chains of one target.
    """
    found: dict[str, list[tuple[Path, Target]]] = {}
    failures = {}
    for file in _fasta_files(path):
        try:
            for target in _read_file(file, complexes):
                found.setdefault(target.name, []).append((file, target))
        except InputError as error:
            failures[file.name] = str(error)
    targets = []
    for name, namesakes in found.items():
        if len({target.sequences for _, target in namesakes}) == 1:
            targets.append(namesakes[0][1])
        else:  # Letting one of them win would make its files depend on the order of the folder.
            files = ", ".join(dict.fromkeys(str(file) for file, _ in namesakes))
            failures[name] = (
                f"different sequences share this name in {files}; make the headers differ "
                "before their first space"
            )
    return sorted(targets, key=lambda target: (target.length, target.name)), failures
