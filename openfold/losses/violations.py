"""Structural violations (supplement 1.9.11): peptide bonds, clashes and residue geometry."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from openfold.geometry.tables import Table, built_once
from openfold.geometry.vectors import distances, masked_mean, norm, normalize, pair_mask
from openfold.losses.clashes import between_residue_clashes
from openfold.np import residue_constants as rc

_EPS = 1e-6
_PEPTIDE_TERMS = ("bonds_c_n_loss_mean", "angles_ca_c_n_loss_mean", "angles_c_n_ca_loss_mean")


@built_once
def _peptide_geometry(legacy_angle_stddev: bool) -> Table:
    """[21, 3, 2]: mean and deviation of each of `_PEPTIDE_TERMS`, by the second residue's type."""
    lengths, deviations = rc.between_res_bond_length_c_n, rc.between_res_bond_length_stddev_c_n
    ca_c_n = rc.between_res_cos_angles_ca_c_n
    if legacy_angle_stddev:
        ca_c_n = [ca_c_n[0], deviations[0]]
    is_proline = [name == "PRO" for name in rc.resnames]
    return Table(
        [
            [[lengths[i], deviations[i]], ca_c_n, rc.between_res_cos_angles_c_n_ca]
            for i in is_proline
        ]
    )


@built_once
def _distance_bounds(overlap_tolerance: float, tolerance_factor: float) -> tuple[Table, Table]:
    bounds = rc.make_atom14_dists_bounds(overlap_tolerance, tolerance_factor)
    return Table(bounds["lower_bound"]), Table(bounds["upper_bound"])


def _peptide_bonds(batch: Mapping[str, Tensor]) -> Bool[Tensor, "*batch res res"]:
    """Whether residue j follows residue i, in the same chain and with no gap."""
    index = batch["residue_index"]
    bonded = index.unsqueeze(-1) + 1 == index.unsqueeze(-2)
    if "asym_id" in batch:
        bonded = bonded & (batch["asym_id"].unsqueeze(-1) == batch["asym_id"].unsqueeze(-2))
    return bonded


def _peptide_violations(
    atom14: Tensor, exists: Tensor, bonded_to_next: Tensor, ideal: Tensor, tolerance_factor: float
) -> dict[str, Tensor]:
    # The path CA, C, next N, next CA: one bond length and the cosines of the angles at its ends.
    path = torch.cat([atom14[..., :-1, 1:3, :], atom14[..., 1:, :2, :]], dim=-2)
    steps = path.diff(dim=-2)
    directions = normalize(steps, _EPS)
    cosines = -(directions[..., :-1, :] * directions[..., 1:, :]).sum(-1)
    measured = torch.cat([norm(steps[..., 1:2, :], _EPS), cosines], dim=-1)

    bond = exists[..., :-1, 2] * exists[..., 1:, 0] * bonded_to_next
    mask = torch.stack([bond, bond * exists[..., :-1, 1], bond * exists[..., 1:, 1]], dim=-1)
    mean, stddev = ideal.unbind(-1)
    excess = (((measured - mean).square() + _EPS).sqrt() - tolerance_factor * stddev).relu()

    per_bond = (excess * mask).sum(-1)
    per_residue = 0.5 * (F.pad(per_bond, (0, 1)) + F.pad(per_bond, (1, 0)))
    return {
        **dict(zip(_PEPTIDE_TERMS, masked_mean(mask, excess, -2, _EPS).unbind(-1), strict=True)),
        "connections_per_residue_loss_sum": per_residue,
        "connections_per_residue_violation_mask": (per_residue > 0).float(),
    }


def _within_residue_violations(
    atom14: Tensor, exists: Tensor, lower: Tensor, upper: Tensor
) -> dict[str, Tensor]:
    pairs = pair_mask(exists)
    pairs.diagonal(dim1=-2, dim2=-1).zero_()
    lengths = distances(atom14, atom14)
    excess = pairs * ((lower - lengths).relu() + (lengths - upper).relu())
    violated = (excess > 0).float()
    # AlphaFold adds the sums over the rows and over the columns of this symmetric matrix.
    return {
        "per_atom_loss_sum": 2 * excess.sum(-1),
        "per_atom_num_clash": 2 * violated.sum(-1),
        "per_atom_violations": violated.amax(-1),
    }


def find_structural_violations(
    batch: Mapping[str, Tensor],
    atom14_pred_positions: Float[Tensor, "*batch res 14 3"],
    violation_tolerance_factor: float,
    clash_overlap_tolerance: float,
    legacy_angle_stddev: bool = False,
) -> dict[str, Any]:
    """Every violation and where it is, under upstream's keys.

    A length or angle may be `violation_tolerance_factor` standard deviations off, and two atoms
    may overlap by `clash_overlap_tolerance` Å.
    """
    atom14, aatype = atom14_pred_positions.float(), batch["aatype"]
    exists, bonded = batch["atom14_atom_exists"].float(), _peptide_bonds(batch)
    ideal = _peptide_geometry(legacy_angle_stddev)[aatype[..., 1:]]
    lower, upper = _distance_bounds(clash_overlap_tolerance, violation_tolerance_factor)

    between = _peptide_violations(
        atom14, exists, bonded.diagonal(1, dim1=-2, dim2=-1), ideal, violation_tolerance_factor
    )
    between |= between_residue_clashes(atom14, exists, aatype, bonded, clash_overlap_tolerance)
    within = _within_residue_violations(atom14, exists, lower[aatype], upper[aatype])
    bad_atoms = torch.maximum(between["clashes_per_atom_clash_mask"], within["per_atom_violations"])
    return {
        "between_residues": between,
        "within_residues": within,
        "total_per_residue_violations_mask": torch.maximum(
            bad_atoms.amax(-1), between["connections_per_residue_violation_mask"]
        ),
    }


def violation_loss(
    violations: Mapping[str, Any],
    atom14_atom_exists: Float[Tensor, "*batch res 14"],
    average_clashes: bool = False,
) -> Float[Tensor, "*batch"]:
    """The peptide terms, plus the overlap per atom: summed or, if asked, averaged over clashes."""
    between, within = violations["between_residues"], violations["within_residues"]
    per_atom = between["clashes_per_atom_loss_sum"] + within["per_atom_loss_sum"]
    if average_clashes:
        clashes = between["clashes_per_atom_num_clash"] + within["per_atom_num_clash"]
        per_atom = per_atom / clashes.clamp(min=1)
    overlap = masked_mean(atom14_atom_exists, per_atom, (-2, -1), _EPS)
    return sum((between[term] for term in _PEPTIDE_TERMS), overlap)
