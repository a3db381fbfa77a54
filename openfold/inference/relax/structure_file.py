"""Relaxation of a PDB or mmCIF file. Names, numbers, B-factors and metadata stay as they are."""

import logging
from pathlib import Path

import gemmi
import numpy as np
from ml_collections import ConfigDict

from openfold.errors import InputError
from openfold.files import atomic_write, read_text
from openfold.inference.relax.amber import relax
from openfold.np import residue_constants as rc
from openfold.np.protein import Protein

logger = logging.getLogger(__name__)

_LONGEST_PEPTIDE_BOND = 2.0  # Å; residues this close are bonded, whatever their numbers say


def relaxed_path(source: Path, folder: Path | None) -> Path:
    """`x_unrelaxed.pdb` and `x.pdb` both give `x_relaxed.pdb`."""
    name = Path(source.name.removesuffix(".gz"))
    return (
        folder or source.parent
    ) / f"{name.stem.removesuffix('_unrelaxed')}_relaxed{name.suffix}"


def relax_file(source: Path, target: Path, config: ConfigDict, platform: str | None = None) -> None:
    """Write `target` in the format of `source`, and only if relaxation succeeds."""
    structure, document = _read(source)
    _keep_protein_atoms(structure, source)
    residues = [(index, residue) for index, chain in enumerate(structure[0]) for residue in chain]
    try:
        relaxed = relax(_protein(structure, residues), config, platform)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    for positions, (_, residue) in zip(relaxed.atom_positions.round(3), residues, strict=True):
        for atom in residue:
            atom.pos = gemmi.Position(*positions[rc.atom_order[atom.name]])
    if document is not None:
        groups = gemmi.MmcifOutputGroups(False, atoms=True, group_pdb=True)
        structure.update_mmcif_block(document[0], groups)
    with atomic_write(target, "w") as file:
        file.write(structure.make_pdb_string() if document is None else document.as_string())


def _read(path: Path) -> tuple[gemmi.Structure, gemmi.cif.Document | None]:
    text = read_text(path)
    try:
        if "_atom_site." in text:
            document = gemmi.cif.read_string(text)
            structure = gemmi.make_structure_from_block(document[0])
        else:
            document, structure = None, gemmi.read_pdb_string(text)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{path}: not a valid structure file ({error})") from error
    if not len(structure) or not structure[0].count_atom_sites():
        raise InputError(f"{path}: holds no atoms; expected a PDB or mmCIF file")
    return structure, document


def _keep_protein_atoms(structure: gemmi.Structure, path: Path) -> None:
    """What is not relaxed would be left behind by the atoms that are."""
    before = sum(model.count_atom_sites() for model in structure)
    del structure[1:]
    structure.add_entity_types()
    structure.remove_ligands_and_waters()
    structure.remove_alternative_conformations()
    structure.remove_hydrogens()
    structure.remove_empty_chains()
    if not len(structure[0]):
        raise InputError(f"{path}: holds no protein chain")
    if removed := before - structure[0].count_atom_sites():
        logger.warning(
            "%s: left out %d atoms (hydrogens, water, ligands, alternate locations, later models).",
            path,
            removed,
        )


def _protein(structure: gemmi.Structure, residues: list[tuple[int, gemmi.Residue]]) -> Protein:
    positions = np.zeros((len(residues), rc.atom_type_num, 3))
    mask = np.zeros(positions.shape[:2])
    for row, (chain, residue) in enumerate(residues):
        where = f"{residue.name} {structure[0][chain].name} {residue.seqid}"
        if residue.name not in rc.resname_to_idx:
            raise InputError(f"residue {where} is not one of the 20 standard amino acids")
        for atom in residue:
            # An unknown residue is relaxed as alanine or glycine.
            if atom.name not in [
                *rc.residue_atoms.get(residue.name, rc.residue_atoms["ALA"]),
                "OXT",
            ]:
                raise InputError(f"residue {where} has an unexpected atom, {atom.name}")
            positions[row, rc.atom_order[atom.name]] = atom.pos.tolist()
            mask[row, rc.atom_order[atom.name]] = 1
    numbers = np.array([residue.seqid.num or 0 for _, residue in residues])
    bonds = positions[1:, rc.atom_order["N"]] - positions[:-1, rc.atom_order["C"]]
    linked = np.isin(np.diff(numbers), (0, 1)) | (
        np.linalg.norm(bonds, axis=-1) < _LONGEST_PEPTIDE_BOND
    )
    return Protein(
        atom_positions=positions,
        aatype=np.array([rc.resname_to_idx[residue.name] for _, residue in residues]),
        atom_mask=mask,
        residue_index=np.append(0, np.where(linked, 1, 2).cumsum()),
        b_factors=np.zeros_like(mask),
        chain_index=np.array([chain for chain, _ in residues]),
    )
