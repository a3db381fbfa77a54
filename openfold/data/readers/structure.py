"""The protein chains of a structure file."""

from __future__ import annotations

import re
from dataclasses import dataclass

import gemmi
import numpy as np

from openfold.data.readers.atoms import place_atoms
from openfold.data.readers.blob import Blob
from openfold.data.readers.coordinates import names
from openfold.data.readers.coordinates.formats import blaming, open_structure
from openfold.data.readers.coordinates.names import one_letter
from openfold.data.readers.coordinates.polymers import is_amino_acid, is_chromophore, mark_polymers
from openfold.data.readers.header import Header
from openfold.data.records import ChainStructure, Structure, encode_sequence
from openfold.files import PathLike
from openfold.np import residue_constants as rc

MAX_STRUCTURE_BYTES = 1 << 30

_PEPTIDES = (gemmi.PolymerType.PeptideL, gemmi.PolymerType.PeptideD)
_NEAREST_LETTER = {"U": "C", "O": "K"}
_BACKBONE = {name: name for name in ("N", "CA", "C", "O", "CB")}
# A chromophore stands for the first of its three residues.
_CHROMOPHORE_BACKBONE = {"N": "N", "N1": "N", "CA1": "CA", "C1": "C", "CB1": "CB"}
_MAX_MUTATED_SHARE = 0.2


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
    opened = open_structure(blob, MAX_STRUCTURE_BYTES)
    structure, header = opened.structure, opened.header
    # Only what gemmi raises is covered, so that our own bugs show.
    with blaming(blob, UnicodeError, RuntimeError):
        del structure[1:]
        structure.merge_chain_parts()
        _standardize_names(structure)
        mark_polymers(structure)
        structure.assign_subchains()
        structure.ensure_entities()
        structure.assign_label_seq_id()
        chains = _protein_chains(structure, header)
    return Structure(chains, header.resolution, header.release_date, header.methods)


def _standardize_names(structure: gemmi.Structure) -> None:
    renamed = {}
    for chain in structure[0]:
        for residue in chain:
            name = residue.name
            if name in names.FORCE_FIELD_NAMES:
                residue.name = renamed[name] = names.standard_residue_name(residue)
            elif name not in rc.restype_3to1 and name != "HOH" and is_chromophore(residue):
                _keep_atoms(residue, _CHROMOPHORE_BACKBONE)
    if any(old != new for old, new in renamed.items()):
        renamed = names.FORCE_FIELD_NAMES | renamed
        for entity in structure.entities:
            entity.full_sequence = [renamed.get(name, name) for name in entity.full_sequence]


def _keep_atoms(residue: gemmi.Residue, new_names: dict[str, str]) -> None:
    for index in reversed(range(len(residue))):
        if name := new_names.get(residue[index].name):
            residue[index].name = name
        else:
            del residue[index]


def _protein_chains(structure: gemmi.Structure, header: Header) -> dict[str, ChainStructure]:
    polymers: dict[str, _Polymer] = {}
    places: list[int] = []
    atom_counts: list[int] = []
    numbers: list[int] = []
    length = 0
    for chain in structure[0]:
        for span in chain.subchains():
            chain_id = _chain_id(structure, chain.name.strip() or "A", span, polymers)
            polymer = _polymer(structure, header, chain_id, span) if chain_id else None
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


def _chain_id(
    structure: gemmi.Structure, author_id: str, span: gemmi.ResidueSpan, found: dict[str, _Polymer]
) -> str:
    """Some programs give all chains one author id, or none, and tell them apart by label."""
    if author_id not in found:
        return author_id
    label = span.subchain_id()
    if span[0].entity_type != gemmi.EntityType.Polymer or label == found[author_id].label_id:
        return ""
    return f"{author_id}{label}" if label in found or structure[0].find_chain(label) else label


def _polymer(
    structure: gemmi.Structure, header: Header, chain_id: str, span: gemmi.ResidueSpan
) -> _Polymer | None:
    if span[0].entity_type != gemmi.EntityType.Polymer:
        return None
    entity = structure.get_entity_of(span)
    kind = entity.polymer_type if entity else gemmi.PolymerType.Unknown
    if (span.check_polymer_type() if kind == gemmi.PolymerType.Unknown else kind) not in _PEPTIDES:
        return None
    _name_terminal_oxygens(span[len(span) - 1])
    entity_id = entity.name if entity else ""
    declared = [name.partition(",")[0] for name in entity.full_sequence] if entity else []
    if not declared:
        sequence, places = _observed(span)
        return (
            _Polymer(chain_id, span.subchain_id(), entity_id, sequence, places)
            if sequence
            else None
        )
    sequence = _declared_sequence(declared, header.sequences.get(entity_id, ""))
    places = _declared_places(span, declared)
    if _mutated(span, places):  # Perhaps renumbered by an editor.
        numbers = [residue.label_seq for residue in span]
        aligned = _aligned_places(span, declared)
        if aligned.count(-1) < places.count(-1):
            places = aligned
        else:
            for residue, number in zip(span, numbers, strict=True):
                residue.label_seq = number
        _add_mutated(span, places, len(declared))
    return _Polymer(chain_id, span.subchain_id(), entity_id, sequence, places)


def _name_terminal_oxygens(last: gemmi.Residue) -> None:
    if last.name in rc.restype_3to1:
        for atom in last:
            atom.name = names.standard_atom_name(last.name, atom.name)


def _declared_sequence(declared: list[str], code: str) -> str:
    """The one-letter code knows the parents of more modified residues than gemmi does.

    But it spells a chromophore with three letters, and Boltz fills it with `X`.
    """
    if len(code) != len(declared) or not re.fullmatch("[A-Z]+", code) or not code.strip("X"):
        return "".join(map(one_letter, declared))
    return "".join(map(rc.restype_3to1.get, declared, code))  # type: ignore[arg-type]


def _declared_places(span: gemmi.ResidueSpan, declared: list[str]) -> list[int]:
    """Where two residues share a position, the one that is declared first."""
    places = []
    for residue in span:
        place, name = (residue.label_seq or 0) - 1, residue.name
        agrees = 0 <= place < len(declared) and (
            name == declared[place] or _parent(name) == _parent(declared[place]) != "X"
        )
        places.append(place if agrees else -1)
    return places


def _parent(name: str) -> str:
    return _NEAREST_LETTER.get(letter := one_letter(name), letter)


def _mutated(span: gemmi.ResidueSpan, places: list[int]) -> list[int]:
    """The residues that have no place, although no other residue has theirs."""
    if -1 not in places:
        return []
    taken = set(places) - {-1}
    return [i for i, p in enumerate(places) if p < 0 and (span[i].label_seq or 0) - 1 not in taken]


def _add_mutated(span: gemmi.ResidueSpan, places: list[int], length: int) -> None:
    """A few residues that differ from the declared ones give their backbone."""
    mutated = _mutated(span, places)
    for index in mutated if len(mutated) <= max(1, _MAX_MUTATED_SHARE * len(places)) else ():
        if 0 < (number := span[index].label_seq or 0) <= length:
            places[index] = number - 1
            _keep_atoms(span[index], _BACKBONE)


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
        letter = one_letter(residue.name)
        if (letter == "X" and not is_amino_acid(residue)) or residue.seqid == previous:
            places.append(-1)
            continue
        previous = residue.seqid
        places.append(len(letters))
        letters.append(letter)
    return "".join(letters), places
