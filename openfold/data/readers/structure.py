"""mmCIF and PDB files, through gemmi."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import gemmi
import numpy as np

from openfold.data.readers.atoms import place_atoms
from openfold.data.readers.blob import Blob
from openfold.data.readers.header import Header, mmcif_header, pdb_header
from openfold.data.records import ChainStructure, Structure, encode_sequence
from openfold.errors import InputError
from openfold.files import PathLike

MAX_STRUCTURE_BYTES = 1 << 30
# Old PDB files keep their id and a line number where new ones have element and charge.
_PDB_COLUMNS = 72

_MMCIF_START = re.compile(rb"(?:\s*#[^\n]*\n)*\s*data_", re.IGNORECASE)
_PROTEINNET_START = re.compile(rb"\s*\[(ID|PRIMARY)\]")
_PEPTIDES = (gemmi.PolymerType.PeptideL, gemmi.PolymerType.PeptideD)
_FORCE_FIELD_NAMES = {
    name: letter
    for letter, names in {
        "H": "HID HIE HIP HSD HSE HSP",
        "C": "CYX CYM",
        "D": "ASH",
        "E": "GLH",
        "K": "LYN",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class _Polymer:
    """A protein chain, and the place in its sequence of each residue of its subchain, or -1."""

    chain_id: str
    label_id: str
    entity_id: str
    sequence: str
    places: list[int]


def read_structure(file: PathLike | Blob) -> Structure:
    """The protein chains of the first model.

    A chain's sequence is the declared one (`_entity_poly_seq`, SEQRES), with modified residues as
    their parents. Where none is declared, it is that of the residues present.
    """
    blob = Blob.of(file)
    content = blob.read(MAX_STRUCTURE_BYTES)
    # gemmi refuses a file with these. Our own code after it is not covered, so its bugs show.
    with _blaming(blob, ValueError, RuntimeError, IndexError):
        structure, header = _parse(blob, content)
    with _blaming(blob, UnicodeError, RuntimeError):
        chains = _protein_chains(structure, header)
    return Structure(chains, header.resolution, header.release_date, header.methods)


@contextmanager
def _blaming(blob: Blob, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        located = re.match(r"(?:data|string):(\d+)\S*(?: in \S+)? *(.*)", str(error))
        line, cause = (int(located[1]), located[2]) if located else (None, str(error))
        raise blob.error(f"not a valid structure file ({cause.strip()[:200]})", line) from error


def _parse(blob: Blob, content: bytes) -> tuple[gemmi.Structure, Header]:
    if _PROTEINNET_START.match(content) or ".core" in blob.name.lower()[-8:]:
        raise blob.error(
            "ProteinNet .core files are not supported: they hold only the backbone, and the "
            "losses need side chains. Use the entry's mmCIF file."
        )
    if _MMCIF_START.match(content):
        blocks = gemmi.cif.read_string(content, check_level=0)
        block = next((b for b in blocks if b.find_values("_atom_site.Cartn_x")), blocks[0])
        structure, header = gemmi.make_structure_from_block(block), mmcif_header(block)
    else:
        structure = gemmi.read_pdb_string(content, max_line_length=_PDB_COLUMNS, ignore_ter=True)
        header = pdb_header(structure, content)
    if not len(structure) or not len(structure[0]):
        raise blob.error("holds no atoms; expected a whole mmCIF or PDB file")
    del structure[1:]
    structure.merge_chain_parts()
    structure.add_entity_types()
    structure.assign_subchains()
    structure.ensure_entities()
    structure.assign_label_seq_id()
    return structure, header


def _protein_chains(structure: gemmi.Structure, header: Header) -> dict[str, ChainStructure]:
    polymers: dict[str, _Polymer] = {}
    places: list[int] = []
    atom_counts: list[int] = []
    numbers: list[int] = []
    length = 0
    for chain in structure[0]:
        for span in chain.subchains():
            chain_id = chain.name.strip() or "A"
            polymer = None if chain_id in polymers else _polymer(structure, header, chain_id, span)
            atom_counts += map(len, span)
            if polymer is None:
                places += [-1] * len(span)
                numbers += [0] * len(span)
                continue
            polymers[chain_id] = polymer
            places += [place + length if place >= 0 else -1 for place in polymer.places]
            numbers += [residue.seqid.num or 0 for residue in span]
            length += len(polymer.sequence)
    if not polymers:
        return {}

    aatype = encode_sequence("".join(polymer.sequence for polymer in polymers.values()))
    atoms = place_atoms(structure, np.repeat(places, atom_counts), aatype)
    residue_numbers = np.zeros(length + 1, np.int32)  # Place -1 lands on the spare one.
    residue_numbers[places] = numbers
    chains, start = {}, 0
    for chain_id, polymer in polymers.items():
        part = slice(start, start := start + len(polymer.sequence))
        chains[chain_id] = ChainStructure(
            chain_id,
            polymer.sequence,
            atoms.positions[part],
            atoms.mask[part],
            atoms.b_factors[part],
            residue_numbers[part],
            polymer.label_id,
            polymer.entity_id,
        )
    return chains


def _polymer(
    structure: gemmi.Structure, header: Header, chain_id: str, span: gemmi.ResidueSpan
) -> _Polymer | None:
    if span[0].entity_type != gemmi.EntityType.Polymer:
        return None
    entity = structure.get_entity_of(span)
    kind = entity.polymer_type if entity else gemmi.PolymerType.Unknown
    if (span.check_polymer_type() if kind == gemmi.PolymerType.Unknown else kind) not in _PEPTIDES:
        return None
    entity_id = entity.name if entity else ""
    declared = [names.partition(",")[0] for names in entity.full_sequence] if entity else []
    if not declared:
        sequence, places = _observed(span)
        return (
            _Polymer(chain_id, span.subchain_id(), entity_id, sequence, places)
            if sequence
            else None
        )
    sequence = header.sequences.get(entity_id, "")
    # The archive's code spells a chromophore, which is one residue, with three letters.
    if len(sequence) != len(declared) or not re.fullmatch("[A-Z]+", sequence):
        sequence = "".join(map(_one_letter, declared))
    places = _declared_places(span, declared)
    if places.count(-1) > len(places) / 2:  # Renumbered by an editor.
        places = _aligned_places(span, declared)
    return _Polymer(chain_id, span.subchain_id(), entity_id, sequence, places)


def _declared_places(span: gemmi.ResidueSpan, declared: list[str]) -> list[int]:
    """Where two residues share a position, the one that is declared first."""
    places = []
    for residue in span:
        place, name = (residue.label_seq or 0) - 1, residue.name
        agrees = 0 <= place < len(declared) and (
            name == declared[place] or _one_letter(name) == _one_letter(declared[place]) != "X"
        )
        places.append(place if agrees else -1)
    return places


def _aligned_places(span: gemmi.ResidueSpan, declared: list[str]) -> list[int]:
    alignment = gemmi.align_sequence_to_polymer(declared, span, gemmi.PolymerType.PeptideL)
    place, residues = 0, iter(span.first_conformer())
    for count, operation in re.findall(r"(\d+)([MID])", alignment.cigar_str()):
        for _ in range(int(count)):
            place += operation != "D"
            if operation != "I":
                next(residues).label_seq = place if operation == "M" else None
    return _declared_places(span, declared)


def _observed(span: gemmi.ResidueSpan) -> tuple[str, list[int]]:
    letters: list[str] = []
    places, previous = [], None
    for residue in span:
        letter = _one_letter(residue.name)
        is_cap = letter == "X" and residue.find_atom("CA", "*") is None
        if is_cap or residue.seqid == previous:
            places.append(-1)
            continue
        previous = residue.seqid
        places.append(len(letters))
        letters.append(letter)
    return "".join(letters), places


@lru_cache(maxsize=4096)
def _one_letter(name: str) -> str:
    known = gemmi.find_tabulated_residue(name)
    if known and known.is_amino_acid() and known.one_letter_code.isalpha():
        return known.one_letter_code.upper()
    return _FORCE_FIELD_NAMES.get(name, "X")
