"""From a model's atoms to the 37 slots of each residue, with array operations."""

from __future__ import annotations

from dataclasses import dataclass

import gemmi
import numpy as np
from jaxtyping import Bool, Float32, Int64, UInt8

from openfold.data.readers.coordinates.names import ATOM_ALIASES
from openfold.data.records import ATOMS_PER_RESIDUE, UNKNOWN
from openfold.np import residue_constants as rc

_SLOT = rc.atom_order
_ALIASES = {"SE": "SD", **ATOM_ALIASES}
_NAMED_SLOTS = dict(sorted({**_SLOT, **{a: _SLOT[b] for a, b in _ALIASES.items()}}.items()))
_NAMES = np.array(list(_NAMED_SLOTS), "S8")
_SLOTS = np.array(list(_NAMED_SLOTS.values()))

# A modified residue keeps the atoms that its parent has, an unknown one its backbone.
_ALLOWED = rc.restype_atom37_mask.astype(bool)
_ALLOWED[UNKNOWN, [_SLOT[name] for name in ("N", "CA", "C", "O", "CB")]] = True
_ALLOWED[:, _SLOT["OXT"]] = True


@dataclass(frozen=True, eq=False)
class Atom37:
    positions: Float32[np.ndarray, "res 37 3"]
    mask: Bool[np.ndarray, "res 37"]
    b_factors: Float32[np.ndarray, " res"]


def place_atoms(
    structure: gemmi.Structure,
    residue_of_atom: Int64[np.ndarray, " atoms"],
    aatype: UInt8[np.ndarray, " res"],
) -> Atom37:
    """Place each atom whose residue is not -1. Of alternate locations the most occupied wins."""
    flat = gemmi.FlatStructure(structure)
    flat.strings_as_numbers = False
    coordinates, b_iso = flat.pos, flat.b_iso
    slots = _slots(np.asarray(flat.atom_names), aatype[residue_of_atom])
    usable = (residue_of_atom >= 0) & (slots >= 0) & np.isfinite(coordinates.sum(axis=1))
    atoms = np.flatnonzero(usable)
    atoms = atoms[np.argsort(-flat.occ[atoms], kind="stable")]
    cells, first = np.unique(
        residue_of_atom[atoms] * ATOMS_PER_RESIDUE + slots[atoms], return_index=True
    )
    atoms = atoms[first]

    positions = np.zeros((len(aatype), ATOMS_PER_RESIDUE, 3), np.float32)
    mask = np.zeros((len(aatype), ATOMS_PER_RESIDUE), bool)
    positions.reshape(-1, 3)[cells] = coordinates[atoms]
    mask.reshape(-1)[cells] = True
    _order_arginine_nitrogens(positions, mask)
    totals = np.bincount(residue_of_atom[atoms], np.nan_to_num(b_iso[atoms]), len(aatype))
    return Atom37(positions, mask, (totals / np.maximum(mask.sum(axis=1), 1)).astype(np.float32))


def _slots(names: np.ndarray, aatype: np.ndarray) -> np.ndarray:
    # gemmi leaves the bytes after a name's terminator undefined.
    codes = np.ascontiguousarray(names).view(np.uint8).reshape(-1, 8)
    names = (codes * np.logical_and.accumulate(codes != 0, axis=1)).view("S8")[:, 0]
    found = np.minimum(np.searchsorted(_NAMES, names), len(_NAMES) - 1)
    slots = _SLOTS[found]
    # CHARMM and GROMACS call isoleucine's CD1 CD.
    slots[(slots == _SLOT["CD"]) & (aatype == rc.restype_order["I"])] = _SLOT["CD1"]
    slots[(names == b"SE") & (aatype == rc.restype_order["C"])] = _SLOT["SG"]
    return np.where((_NAMES[found] == names) & _ALLOWED[aatype, slots], slots, -1)


def _order_arginine_nitrogens(positions: np.ndarray, mask: np.ndarray) -> None:
    """NH1 is the one nearer to CD; depositors often swap the names."""
    cd, nh1, nh2 = (_SLOT[name] for name in ("CD", "NH1", "NH2"))
    distances = np.linalg.norm(positions[:, [nh1, nh2]] - positions[:, [cd]], axis=-1)
    swapped = mask[:, [cd, nh1, nh2]].all(axis=1) & (distances[:, 0] > distances[:, 1])
    rows = np.flatnonzero(swapped)[:, None]
    positions[rows, [nh1, nh2]] = positions[rows, [nh2, nh1]]
