"""A protein structure as atom37 arrays, and its text in PDB format."""

import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gemmi
import numpy as np

from openfold.errors import InputError
from openfold.np import residue_constants as rc

PDB_CHAIN_IDS = string.ascii_uppercase + string.ascii_lowercase + string.digits
PDB_MAX_CHAINS = len(PDB_CHAIN_IDS)


@dataclass(frozen=True)
class Protein:
    atom_positions: np.ndarray  # [res, 37, 3], Å
    aatype: np.ndarray  # [res], indices into restypes_with_x
    atom_mask: np.ndarray  # [res, 37]
    residue_index: np.ndarray  # [res], the numbers that a file shows
    b_factors: np.ndarray  # [res, 37]
    chain_index: np.ndarray | None = None  # [res], from 0; None is one chain
    remark: str | None = None
    parents: Sequence[str] | None = None  # names of the templates
    parents_chain_index: Sequence[int] | None = None  # the chain that each template served


def from_prediction(
    features: Mapping[str, np.ndarray],
    result: Mapping[str, Any],
    b_factors: np.ndarray | None = None,
    remove_leading_feature_dimension: bool = True,
    remark: str | None = None,
    parents: Sequence[str] | None = None,
    parents_chain_index: Sequence[int] | None = None,
) -> Protein:
    """One sample's inputs and outputs, as NumPy arrays, with the residues numbered from 1."""

    def feature(name: str) -> np.ndarray:
        return features[name][0] if remove_leading_feature_dimension else features[name]

    aatype, atom_mask = feature("aatype"), result["final_atom_mask"]
    return Protein(
        atom_positions=result["final_atom_positions"],
        aatype=aatype,
        atom_mask=atom_mask,
        residue_index=feature("residue_index") + 1,
        b_factors=np.zeros_like(atom_mask) if b_factors is None else b_factors,
        chain_index=feature("asym_id") - 1 if "asym_id" in features else np.zeros_like(aatype),
        remark=remark,
        parents=parents,
        parents_chain_index=parents_chain_index,
    )


def ideal_atom_mask(prot: Protein) -> np.ndarray:
    """The atoms that the residues have, resolved or not."""
    return rc.STANDARD_ATOM_MASK[prot.aatype]


def to_pdb(prot: Protein, chain_ids: Sequence[str] = PDB_CHAIN_IDS) -> str:
    """The text of a PDB file, in which chain i is called `chain_ids[i]`."""
    chain_index = np.zeros(len(prot.aatype)) if prot.chain_index is None else prot.chain_index
    chain_index = np.asarray(chain_index).astype(int)
    _check_fits_pdb(prot, chain_index, chain_ids)
    lines = [f"REMARK {line}" for line in (prot.remark or "").splitlines()]
    lines += _parent_records(prot)
    lines += ["MODEL        1", *_atom_records(prot, chain_index, chain_ids), "ENDMDL", "END"]
    return "".join(f"{line:<80}\n" for line in lines)


def _check_fits_pdb(prot: Protein, chain_index: np.ndarray, chain_ids: Sequence[str]) -> None:
    """The format's columns are fixed, so a value that is too wide would corrupt the file."""
    present = np.asarray(prot.atom_mask) >= 0.5
    ranges = {
        "residue types": (prot.aatype, 0, rc.unk_restype_index),
        "chain indices": (chain_index, 0, len(chain_ids) - 1),
        "residue numbers": (prot.residue_index, -999, 9999),
        "coordinates": (np.asarray(prot.atom_positions)[present], -999.999, 9999.999),
        "B-factors": (np.asarray(prot.b_factors)[present], -99.99, 999.99),
        "atom numbers": (present.sum() + np.count_nonzero(np.diff(chain_index)) + 1, 0, 99999),
    }
    for what, (values, low, high) in ranges.items():
        values = np.atleast_1d(values)
        outside = values[~((values >= low) & (values <= high))]
        if outside.size:
            raise InputError(
                f"The PDB format cannot hold this structure: {what} must be from {low} to {high}, "
                f"but one is {outside[0]}."
            )
    for index in np.unique(chain_index):
        if len(chain_ids[index]) != 1:
            raise InputError(f"A PDB chain id has one character; {chain_ids[index]!r} does not.")


def _parent_records(prot: Protein) -> list[str]:
    parents = prot.parents or []
    by_chain: dict[int, list[str]] = {}
    for chain, parent in zip(prot.parents_chain_index or [0] * len(parents), parents, strict=True):
        by_chain.setdefault(chain, []).extend(parent.split())
    chains = range(max(by_chain, default=-1) + 1)
    return [f"PARENT {' '.join(by_chain.get(chain, ['N/A']))}" for chain in chains]


def _atom_records(
    prot: Protein, chain_index: np.ndarray, chain_ids: Sequence[str]
) -> Iterator[str]:
    serial = 0
    for i, chain in enumerate(chain_index):
        name, number = rc.resnames[int(prot.aatype[i])], int(prot.residue_index[i])
        residue = f"{name} {chain_ids[chain]}{number:>4}"
        for slot in np.flatnonzero(np.asarray(prot.atom_mask[i]) >= 0.5):
            serial += 1
            atom, (x, y, z) = rc.atom_types[slot], prot.atom_positions[i][slot]
            yield (
                f"ATOM  {serial:>5}  {atom:<3} {residue}    {x:8.3f}{y:8.3f}{z:8.3f}"
                f"  1.00{prot.b_factors[i][slot]:6.2f}{atom[0]:>12}"
            )
        if i + 1 == len(chain_index) or chain_index[i + 1] != chain:
            serial += 1
            yield f"TER   {serial:>5}      {residue}"


def from_pdb_string(pdb_str: str, chain_id: str | None = None) -> Protein:
    """Read the amino acids of a single-model PDB file: of one chain, or of all.

    Non-standard residues become unknown ones, and waters and ligands are left out. A chain's
    index is its id's place in `PDB_CHAIN_IDS`, so `to_pdb` gives it the same id back.
    """
    rows = list(_amino_acids(_only_model(pdb_str), chain_id))
    if not rows:
        where = "" if chain_id is None else f" in chain {chain_id!r}"
        raise InputError(f"The PDB text has no amino acids{where}.")
    atoms = np.stack([_atom37(residue) for _, residue in rows])
    indices = _chain_indices([chain for chain, _ in rows])
    parents = [
        (name, chain)
        for chain, record in enumerate(x for x in pdb_str.splitlines() if x.startswith("PARENT"))
        for name in record.split()[1:]
        if name != "N/A"
    ]
    return Protein(
        atom_positions=atoms[..., :3],
        aatype=np.array([rc.resname_to_idx.get(r.name, rc.unk_restype_index) for _, r in rows]),
        atom_mask=atoms[..., 3],
        residue_index=np.array([residue.seqid.num for _, residue in rows]),
        b_factors=atoms[..., 4],
        chain_index=np.array([indices[chain] for chain, _ in rows]),
        parents=[name for name, _ in parents] or None,
        parents_chain_index=[chain for _, chain in parents] or None,
    )


def _only_model(pdb_str: str) -> gemmi.Model:
    # The columns are counted in bytes, so each character has to be one.
    lines = pdb_str.lstrip("\ufeff").replace("\xa0", " ").encode("ascii", "replace").splitlines()
    for number, line in enumerate(lines, start=1):
        if b"\0" in line or b"\x1b" in line:
            raise InputError(f"Line {number} of the PDB text holds a control character.")
    try:
        structure = gemmi.read_pdb_string(b"\n".join(lines).decode())
    except (RuntimeError, ValueError) as error:
        raise InputError(f"The PDB text cannot be read: {error}") from error
    if len(structure) != 1:
        raise InputError(f"The PDB text must hold one model, but it has {len(structure)}.")
    return structure[0]


def _amino_acids(model: gemmi.Model, chain_id: str | None) -> Iterator[tuple[str, gemmi.Residue]]:
    for chain in model:
        if chain_id not in (None, chain.name):
            continue
        for residue in chain.first_conformer():
            atoms = {atom.name for atom in residue}
            standard = residue.het_flag == "A" and residue.name in rc.resname_to_idx
            if not (standard and atoms & rc.atom_order.keys()) and not atoms >= {"N", "CA", "C"}:
                continue
            if residue.seqid.icode != " ":
                raise InputError(
                    f"Residue {residue.seqid} of chain {chain.name!r} has an insertion code, "
                    "which a Protein cannot hold. Renumber the chain."
                )
            yield chain.name, residue


def _atom37(residue: gemmi.Residue) -> np.ndarray:
    """[37, 5]: x, y, z, presence and B-factor of each atom's most occupied location."""
    atoms = np.zeros((rc.atom_type_num, 5))
    for atom in sorted(residue, key=lambda atom: -atom.occ):
        if atom.name in rc.atom_order and not atoms[rc.atom_order[atom.name], 3]:
            atoms[rc.atom_order[atom.name]] = *atom.pos.tolist(), 1, atom.b_iso
    return atoms


def _chain_indices(names: Sequence[str]) -> dict[str, int]:
    """An id that `PDB_CHAIN_IDS` lacks, such as a blank one, takes the first free index."""
    indices = {name: i for i, name in enumerate(PDB_CHAIN_IDS) if name in names}
    for name in names:
        if name not in indices:
            indices[name] = min(set(range(len(indices) + 1)) - set(indices.values()))
    return indices
