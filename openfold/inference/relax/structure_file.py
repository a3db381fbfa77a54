"""Relaxation of a PDB or mmCIF file. Names, numbers, B-factors and metadata stay as they are."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
from ml_collections import ConfigDict

from openfold.data.readers.blob import Blob
from openfold.data.readers.coordinates import names
from openfold.data.readers.coordinates.formats import blaming, open_structure
from openfold.data.readers.coordinates.polymers import MAX_PEPTIDE_BOND, mark_polymers
from openfold.data.readers.structure import MAX_STRUCTURE_BYTES
from openfold.errors import InputError
from openfold.files import atomic_write
from openfold.inference.relax.amber import relax
from openfold.np import residue_constants as rc
from openfold.np.protein import Protein

logger = logging.getLogger(__name__)

_WRITTEN_AS = {".bcif": ".cif", ".gro": ".pdb", ".pqr": ".pdb", ".pdbqt": ".pdb"}


def relaxed_path(source: Path, folder: Path | None) -> Path:
    """`x_unrelaxed.pdb` and `x.pdb` both give `x_relaxed.pdb`."""
    name = Path(source.name.removesuffix(".gz"))
    suffix = _WRITTEN_AS.get(name.suffix.lower(), name.suffix)
    return (folder or source.parent) / f"{name.stem.removesuffix('_unrelaxed')}_relaxed{suffix}"


def relax_file(source: Path, target: Path, config: ConfigDict, platform: str | None = None) -> None:
    """Write `target` as mmCIF if `source` is, or else as PDB, and only if relaxation succeeds."""
    blob = Blob.of(source)
    opened = open_structure(blob, MAX_STRUCTURE_BYTES)
    structure = opened.structure
    with blaming(blob, UnicodeError):
        _keep_protein_atoms(structure, source)
    residues = [(index, residue) for index, chain in enumerate(structure[0]) for residue in chain]
    try:
        relaxed = relax(_protein(structure, residues), config, platform)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    for positions, (_, residue) in zip(relaxed.atom_positions.round(3), residues, strict=True):
        for atom, name in zip(residue, _standard_names(residue)[1], strict=True):
            atom.pos = gemmi.Position(*positions[rc.atom_order[name]])
            atom.element = gemmi.Element(name[0])
    if opened.block is not None:
        groups = gemmi.MmcifOutputGroups(False, atoms=True, group_pdb=True)
        structure.update_mmcif_block(opened.block, groups)
    with atomic_write(target, "w") as file:
        file.write(opened.document.as_string() if opened.document else structure.make_pdb_string())


def _standard_names(residue: gemmi.Residue) -> tuple[str, list[str]]:
    name = names.standard_residue_name(residue)
    return name, [names.standard_atom_name(name, atom.name) for atom in residue]


def _keep_protein_atoms(structure: gemmi.Structure, path: Path) -> None:
    """What is not relaxed would be left behind by the atoms that are."""
    before = sum(model.count_atom_sites() for model in structure)
    del structure[1:]
    mark_polymers(structure)
    structure.remove_ligands_and_waters()
    structure.remove_alternative_conformations()
    for chain in structure[0]:
        _remove_where(chain, lambda residue: residue.name in names.CAPS)
        for residue in chain:
            _remove_where(residue, lambda atom: names.is_hydrogen(atom.name))
    structure.remove_empty_chains()
    if not len(structure[0]):
        raise InputError(f"{path}: holds no protein chain")
    if removed := before - structure[0].count_atom_sites():
        kinds = "hydrogens, caps, water, ligands, alternate locations, later models"
        logger.warning("%s: left out %d atoms (%s).", path, removed, kinds)


def _remove_where(items: gemmi.Chain | gemmi.Residue, is_unwanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(items))):
        if is_unwanted(items[index]):
            del items[index]


def _protein(structure: gemmi.Structure, residues: list[tuple[int, gemmi.Residue]]) -> Protein:
    positions = np.zeros((len(residues), rc.atom_type_num, 3))
    mask = np.zeros(positions.shape[:2])
    aatype = np.zeros(len(residues), int)
    for row, (chain, residue) in enumerate(residues):
        where = f"{residue.name} {structure[0][chain].name} {residue.seqid}"
        kind, atom_names = _standard_names(residue)
        if kind not in rc.resname_to_idx:
            raise InputError(f"residue {where} is not one of the 20 standard amino acids")
        aatype[row] = rc.resname_to_idx[kind]
        for atom, name in zip(residue, atom_names, strict=True):
            # An unknown residue is relaxed as alanine or glycine.
            if name not in [*rc.residue_atoms.get(kind, rc.residue_atoms["ALA"]), "OXT"]:
                raise InputError(f"residue {where} has an unexpected atom, {atom.name}")
            positions[row, rc.atom_order[name]] = atom.pos.tolist()
            mask[row, rc.atom_order[name]] = 1
    numbers = np.array([residue.seqid.num or 0 for _, residue in residues])
    bonds = positions[1:, rc.atom_order["N"]] - positions[:-1, rc.atom_order["C"]]
    # Residues this close are bonded, whatever their numbers say.
    linked = np.isin(np.diff(numbers), (0, 1)) | (np.linalg.norm(bonds, axis=-1) < MAX_PEPTIDE_BOND)
    return Protein(
        atom_positions=positions,
        aatype=aatype,
        atom_mask=mask,
        residue_index=np.append(0, np.where(linked, 1, 2).cumsum()),
        b_factors=np.zeros_like(mask),
        chain_index=np.array([chain for chain, _ in residues]),
    )
