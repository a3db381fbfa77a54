"""Alphabets, atom layouts and ideal geometry of the amino acids, under upstream's names.

Arrays have 21 rows: the residues in the order of `restypes`, then the unknown one, which has no
atoms. The measured values and their credits are in `residue_geometry.json`.

The 8 rigid groups of a residue (supplement, Table 2) are the backbone, pre-omega, phi, psi and
chi1 to chi4. Each turns about its own x axis.
"""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import NamedTuple

import numpy as np

_TABLE = resources.files("openfold.np").joinpath("residue_geometry.json")
_RESIDUES = json.loads(_TABLE.read_text(encoding="utf-8"))["residues"]

# Alphabets

restypes = list("ARNDCQEGHILKMFPSTWYV")
restypes_with_x = [*restypes, "X"]
restypes_with_x_and_gap = [*restypes_with_x, "-"]
restype_order = {letter: i for i, letter in enumerate(restypes)}
restype_order_with_x = {letter: i for i, letter in enumerate(restypes_with_x)}
restype_num = unk_restype_index = len(restypes)

unk_restype = "UNK"
resnames = [*_RESIDUES, unk_restype]
resname_to_idx = {name: i for i, name in enumerate(resnames)}
restype_1to3 = dict(zip(restypes, _RESIDUES, strict=True))
restype_3to1 = {name: letter for letter, name in restype_1to3.items()}

ID_TO_HHBLITS_AA = dict(enumerate([*sorted(restypes), "X", "-"]))
HHBLITS_AA_TO_ID = {letter: i for i, letter in ID_TO_HHBLITS_AA.items()}
HHBLITS_AA_TO_ID |= {
    rare: HHBLITS_AA_TO_ID[usual] for rare, usual in zip("BJOUZ", "DXXCE", strict=True)
}
MAP_HHBLITS_AATYPE_TO_OUR_AATYPE = tuple(
    restypes_with_x_and_gap.index(letter) for letter in ID_TO_HHBLITS_AA.values()
)


def sequence_to_onehot(
    sequence: str, mapping: Mapping[str, int], map_unknown_to_x: bool = False
) -> np.ndarray:
    """One row per letter. `map_unknown_to_x` reads a capital outside `mapping` as X."""
    classes = sorted(set(mapping.values()))
    if classes != list(range(len(classes))):
        raise ValueError(f"the mapping must number its classes 0, 1, 2, ...; it has {classes}")
    if map_unknown_to_x:
        if invalid := sorted({c for c in sequence if not (c.isalpha() and c.isupper())}):
            raise ValueError(f"the sequence holds characters that are not residues: {invalid}")
        sequence = "".join(c if c in mapping else "X" for c in sequence)
    return np.eye(len(classes), dtype=np.int32)[[mapping[c] for c in sequence]]


def aatype_to_str_sequence(aatype: Iterable[int]) -> str:
    return "".join(restypes_with_x[i] for i in aatype)


# Atom layouts: atom37 has a slot for every atom name, atom14 packs each residue's own atoms.

atom_types = (  # noqa: SIM905
    "N CA C CB O CG CG1 CG2 OG OG1 SG CD CD1 CD2 ND1 ND2 OD1 OD2 SD CE CE1 CE2 CE3 "
    "NE NE1 NE2 OE1 OE2 CH2 NH1 NH2 OH CZ CZ2 CZ3 NZ OXT"
).split()
atom_order = {name: i for i, name in enumerate(atom_types)}
atom_type_num = len(atom_types)

residue_atoms: dict[str, list[str]] = {name: list(r["atoms"]) for name, r in _RESIDUES.items()}
restype_name_to_atom14_names = {
    name: (residue_atoms.get(name, []) + [""] * 14)[:14] for name in resnames
}
rigid_group_atom_positions = {
    name: [[atom, group, tuple(xyz)] for atom, (group, *xyz) in residue["atoms"].items()]
    for name, residue in _RESIDUES.items()
}
van_der_waals_radius = {"C": 1.7, "N": 1.55, "O": 1.52, "S": 1.8}

# A half turn of the last chi angle exchanges these atoms, so their names are arbitrary.
residue_atom_renaming_swaps = {
    "ASP": {"OD1": "OD2"},
    "GLU": {"OE1": "OE2"},
    "PHE": {"CD1": "CD2", "CE1": "CE2"},
    "TYR": {"CD1": "CD2", "CE1": "CE2"},
}

RESTYPE_ATOM14_TO_ATOM37 = np.zeros((21, 14), np.int64)
RESTYPE_ATOM37_TO_ATOM14 = np.zeros((21, 37), np.int64)
restype_atom14_mask = np.zeros((21, 14), np.float32)
restype_atom37_mask = np.zeros((21, 37), np.float32)
restype_atom14_radius = np.zeros((21, 14), np.float32)
restype_atom14_to_rigid_group = np.zeros((21, 14), np.int64)
restype_atom14_rigid_group_positions = np.zeros((21, 14, 3), np.float32)
restype_atom14_ambiguous_atoms_swap_idx = np.tile(np.arange(14), (21, 1))


def _fill_atom_tables(row: int, name: str) -> None:
    for slot, (atom, (group, *xyz)) in enumerate(_RESIDUES[name]["atoms"].items()):
        RESTYPE_ATOM14_TO_ATOM37[row, slot] = atom_order[atom]
        RESTYPE_ATOM37_TO_ATOM14[row, atom_order[atom]] = slot
        restype_atom14_mask[row, slot] = restype_atom37_mask[row, atom_order[atom]] = 1
        restype_atom14_radius[row, slot] = van_der_waals_radius[atom[0]]
        restype_atom14_to_rigid_group[row, slot] = group
        restype_atom14_rigid_group_positions[row, slot] = xyz
    for pair in residue_atom_renaming_swaps.get(name, {}).items():
        slots = [residue_atoms[name].index(atom) for atom in pair]
        restype_atom14_ambiguous_atoms_swap_idx[row, slots] = slots[::-1]


for _row, _name in enumerate(_RESIDUES):
    _fill_atom_tables(_row, _name)

STANDARD_ATOM_MASK = restype_atom37_mask.astype(np.int32)
restype_atom14_ambiguous_atoms = (restype_atom14_ambiguous_atoms_swap_idx != np.arange(14)).astype(
    np.float32
)

# Torsions and rigid groups

chi_angles_atoms: dict[str, list[list[str]]] = {
    name: [residue["chi_path"][i : i + 4] for i in range(len(residue["chi_path"]) - 3)]
    for name, residue in _RESIDUES.items()
}
# As upstream has it, this list alone has no row for the unknown residue.
chi_angles_mask = [[float(i < len(chis)) for i in range(4)] for chis in chi_angles_atoms.values()]
chi_pi_periodic = [
    [
        float(name in residue_atom_renaming_swaps and i == len(chi_angles_atoms[name]) - 1)
        for i in range(4)
    ]
    for name in resnames
]


def _frame(x_axis: np.ndarray, in_xy_plane: np.ndarray, origin: np.ndarray) -> np.ndarray:
    z_axis = np.cross(x_axis, in_xy_plane)
    axes = np.stack([x_axis, np.cross(z_axis, x_axis), z_axis], axis=1)
    frame = np.eye(4)
    frame[:3, :3] = axes / np.linalg.norm(axes, axis=0)
    frame[:3, 3] = origin
    return frame


def _default_frames(name: str) -> np.ndarray:
    """Each group's frame at torsion zero: in the backbone's, or for chi2-4 the previous chi's."""
    at = {atom: np.array(xyz) for atom, (_, *xyz) in _RESIDUES[name]["atoms"].items()}
    along_x = np.array([1.0, 0.0, 0.0])
    frames = np.zeros((8, 4, 4))
    frames[:2] = np.eye(4)
    frames[2] = _frame(at["N"] - at["CA"], along_x, at["N"])
    frames[3] = _frame(at["C"] - at["CA"], at["CA"] - at["N"], at["C"])
    for i, (_, _, pivot, _) in enumerate(chi_angles_atoms[name]):
        frames[4 + i] = _frame(at[pivot], -along_x if i else at["N"], at[pivot])
    return frames


restype_rigid_group_default_frame = np.stack(
    [*map(_default_frames, _RESIDUES), np.zeros((8, 4, 4))]
).astype(np.float32)

# Bonds

ca_ca = 3.80209737096  # across a trans peptide bond
between_res_bond_length_c_n = [1.329, 1.341]  # in general, and before proline
between_res_bond_length_stddev_c_n = [0.014, 0.016]
between_res_cos_angles_c_n_ca = [-0.5203, 0.0353]  # mean, standard deviation
between_res_cos_angles_ca_c_n = [-0.4473, 0.0311]


class Bond(NamedTuple):
    atom1_name: str
    atom2_name: str
    length: float
    stddev: float


@functools.cache
def ideal_distances(resname: str) -> tuple[Bond, ...]:
    """A residue's bonds, then the distance between the outer atoms of each bond angle."""
    residue = _RESIDUES[resname]
    bonds = {}
    for key, (length, stddev) in residue["bonds"].items():
        first, second = key.split("-")
        bonds[frozenset((first, second))] = Bond(first, second, length, stddev)
    spans = []
    for key, degrees in residue["angles"].items():
        first, apex, last = key.split("-")
        angle, angle_stddev = map(math.radians, degrees)
        a, b = bonds[frozenset((first, apex))], bonds[frozenset((apex, last))]
        x, y = a.length - b.length * math.cos(angle), b.length * math.sin(angle)
        length = math.hypot(x, y)
        # Independent errors in the two bonds and the angle, carried to first order.
        stddev = math.hypot(
            x * a.stddev,
            (b.length - a.length * math.cos(angle)) * b.stddev,
            a.length * y * angle_stddev,
        )
        spans.append(Bond(first, last, length, stddev / length))
    return (*bonds.values(), *spans)


def make_atom14_dists_bounds(
    overlap_tolerance: float = 1.5, bond_length_tolerance_factor: float = 15
) -> dict[str, np.ndarray]:
    """`lower_bound`, `upper_bound` and `stddev` [21, 14, 14] of distances within a residue."""
    pairs = restype_atom14_mask[:, :, None] * restype_atom14_mask[:, None] * (1 - np.eye(14))
    contact = restype_atom14_radius[:, :, None] + restype_atom14_radius[:, None]
    lower, upper, stddev = (contact - overlap_tolerance) * pairs, 1e10 * pairs, 0 * pairs
    for row, (name, atoms) in enumerate(residue_atoms.items()):
        for bond in ideal_distances(name):
            slots = [atoms.index(bond.atom1_name), atoms.index(bond.atom2_name)]
            both_ways = row, slots, slots[::-1]
            lower[both_ways] = bond.length - bond_length_tolerance_factor * bond.stddev
            upper[both_ways] = bond.length + bond_length_tolerance_factor * bond.stddev
            stddev[both_ways] = bond.stddev
    tables = {"lower_bound": lower, "upper_bound": upper, "stddev": stddev}
    return {key: table.astype(np.float32) for key, table in tables.items()}
