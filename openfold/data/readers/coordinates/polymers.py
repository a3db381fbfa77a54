"""Which residues make up a protein chain, in files that do not say."""

from __future__ import annotations

import gemmi

from openfold.data.readers.coordinates.names import CAPS, one_letter, standard_residue_name
from openfold.np import residue_constants as rc

MAX_PEPTIDE_BOND = 2.0  # Å
MAX_CA_STEP = 4.3  # Å


def mark_polymers(structure: gemmi.Structure) -> None:
    """Set each residue's entity type.

    gemmi's own rule goes by the commonest kind of residue and ends at a HETATM record, which
    solvent in ATOM records and a selenocysteine both defeat.
    """
    declared = {name for entity in structure.entities for name in entity.full_sequence}
    for chain in structure[0]:
        residues = list(chain)
        if all(residue.entity_type != gemmi.EntityType.Unknown for residue in residues):
            continue
        if not (span := _protein_span(residues, declared)):
            continue
        for index, residue in enumerate(residues):
            other = gemmi.EntityType.Water if residue.is_water() else gemmi.EntityType.NonPolymer
            residue.entity_type = gemmi.EntityType.Polymer if index in span else other
    structure.add_entity_types()


def is_amino_acid(residue: gemmi.Residue) -> bool:
    if residue.name in rc.resname_to_idx:
        return True
    names = {atom.name for atom in residue}
    if residue.name in CAPS or names.isdisjoint(("CA", "CA1")):
        return False
    is_trace = names == {"CA"} and not gemmi.find_tabulated_residue(residue.name).found()
    is_trace &= residue.het_flag != "H" and residue.name not in ("CAL", "CA2")  # calcium
    return is_trace or one_letter(residue.name) != "X" or len(names & {"N", "C", "N1", "C1"}) > 1


def is_chromophore(residue: gemmi.Residue) -> bool:
    """Three residues fused into one, as in green fluorescent protein."""
    return all(residue.find_atom(name, "*") for name in ("CA1", "CA2"))


def _protein_span(residues: list[gemmi.Residue], declared: set[str]) -> range:
    """From the first amino acid in ATOM records to the last, and all that is bonded to those."""
    acids = [index for index, residue in enumerate(residues) if is_amino_acid(residue)]
    anchors = [index for index in acids if residues[index].het_flag != "H"]
    if not anchors:  # Some converters write nothing but HETATM.
        anchors = [i for i in acids if i and _are_bonded(residues[i - 1], residues[i])]
    if len(anchors) < 2:
        return range(0)

    def extends(index: int, bond: int) -> bool:
        name = residues[index].name
        is_declared = name in declared and name not in rc.restype_3to1
        is_state = standard_residue_name(residues[index]) != name
        one, following = residues[bond : bond + 2]
        is_variant = one.seqid == following.seqid and is_amino_acid(residues[index])
        return is_declared or is_state or is_variant or _are_bonded(one, following)

    first, last = anchors[0], anchors[-1]
    while first and extends(first - 1, first - 1):
        first -= 1
    while last + 1 < len(residues) and extends(last + 1, last):
        last += 1
    return range(first, last + 1)


def _are_bonded(one: gemmi.Residue, following: gemmi.Residue) -> bool:
    for start, end, longest in (("C", "N", MAX_PEPTIDE_BOND), ("CA", "CA", MAX_CA_STEP)):
        if (a := one.find_atom(start, "*")) and (b := following.find_atom(end, "*")):
            return a.pos.dist(b.pos) < longest
    return False
