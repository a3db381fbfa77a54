"""The named chains of FASTA and structure files. A chain's name is that of its alignment folder."""

import logging
import re
from pathlib import Path

from openfold.data.readers.blob import Blob
from openfold.data.readers.fasta import read_fasta
from openfold.data.readers.structure import read_structure
from openfold.errors import InputError

logger = logging.getLogger(__name__)

_FASTA_NAME = re.compile(r"[^.].*\.(?:fasta|fa|faa|fas)(?:\.gz)?", re.IGNORECASE)
_STRUCTURE_NAME = re.compile(r"([^.].*)\.(?:cif|mmcif|pdb|ent)(?:\.gz)?", re.IGNORECASE)
_TAG = re.compile(r"(?:(?:sp|tr)\|)?(\w{1,100})", re.ASCII)


def fasta_chains(path: Path) -> list[tuple[str, str]]:
    """(tag, sequence) of each chain.

    The tag is the header's first word, or the accession of a UniProt header. The chains of one
    record, which `:` separates, are `<tag>_1`, `<tag>_2` and so on.
    """
    chains = []
    for header, joined in read_fasta(path):
        if (tag := _TAG.match(header or path.name)) is None:
            raise InputError(f"{path}: the header {header[:60]!r} must start with a name.")
        sequences = joined.split(":")
        for number, sequence in enumerate(sequences, 1):
            chains.append((f"{tag[1]}_{number}" if len(sequences) > 1 else tag[1], sequence))
    return chains


def structure_chains(path: Path, stem: str) -> list[tuple[str, str]]:
    """`<id>_<chain>` and the sequence of each protein chain, as training looks for them."""
    chains = read_structure(path).chains
    if len(chains) == 1 and ("_" in stem or not "".join(chains).strip()):
        return [(stem, chain.sequence) for chain in chains.values()]
    entry = stem.lower().removeprefix("pdb") if re.fullmatch(r"(?i)(pdb)?\d\w{3}", stem) else stem
    return [(f"{entry}_{chain_id}", chain.sequence) for chain_id, chain in chains.items()]


def read_chains(source: Path) -> tuple[list[tuple[str, str]], int]:
    """The chains of a file or a folder tree, and how many of a folder's files were unreadable."""
    if not source.is_dir():
        chains, unreadable = _file_chains(source), 0
    else:
        chains, unreadable = [], 0
        for path in sorted(source.rglob("*")):
            if _FASTA_NAME.fullmatch(path.name) or _STRUCTURE_NAME.fullmatch(path.name):
                try:
                    chains += _file_chains(path)
                except InputError as error:
                    logger.warning("%s", error)
                    unreadable += 1
    if not chains:
        raise InputError(f"{source} has no protein chain in a .fasta, .fa, .cif or .pdb file.")
    return chains, unreadable


def _file_chains(path: Path) -> list[tuple[str, str]]:
    structure = _STRUCTURE_NAME.fullmatch(path.name)
    if structure and not Blob.of(path).head().startswith(b">"):
        return structure_chains(path, structure[1])
    return fasta_chains(path)
