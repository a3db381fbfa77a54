import math

import pytest
import torch

from openfold.geometry.atoms import atom14_masks
from openfold.losses.violations import find_structural_violations, violation_loss
from openfold.np import residue_constants as rc

IDEAL_ANGLE = math.degrees(math.acos(-0.4473))


def dipeptide(ca_c_n=IDEAL_ANGLE, bond=1.329, second="G"):
    """Only CA and C of the first residue and N and CA of the second, as a flat zigzag."""
    heading = math.pi - math.radians(ca_c_n)
    onward = heading - (math.pi - math.acos(-0.5203))
    atoms, exists = torch.zeros(2, 14, 3), torch.zeros(2, 14)
    atoms[0, 1, 0] = -1.52
    atoms[1, 0] = bond * torch.tensor([math.cos(heading), math.sin(heading), 0])
    atoms[1, 1] = atoms[1, 0] + 1.46 * torch.tensor([math.cos(onward), math.sin(onward), 0])
    exists[0, 1:3] = exists[1, :2] = 1
    aatype = torch.tensor([rc.restype_order["G"], rc.restype_order[second]])
    return {"aatype": aatype, "atom14_atom_exists": exists, "residue_index": torch.arange(2)}, atoms


def between(batch, atoms, **options):
    return find_structural_violations(batch, atoms, 12.0, 1.5, **options)["between_residues"]


def test_ideal_geometry_has_no_violation():
    batch, atoms = dipeptide()
    found = find_structural_violations(batch, atoms, 12.0, 1.5)
    assert violation_loss(found, batch["atom14_atom_exists"]) == 0
    assert not found["total_per_residue_violations_mask"].any()


@pytest.mark.parametrize("angle", [135.0, 160.0])
@pytest.mark.parametrize(("legacy", "stddev"), [(False, 0.0311), (True, 0.014)])
def test_a_bent_angle_is_judged_by_the_angles_own_deviation(angle, legacy, stddev):
    found = between(*dipeptide(angle), legacy_angle_stddev=legacy)
    expected = max(0, abs(math.cos(math.radians(angle)) + 0.4473) - 12 * stddev)
    assert found["angles_ca_c_n_loss_mean"] == pytest.approx(expected, abs=1e-5)
    assert found["connections_per_residue_violation_mask"].tolist() == [expected > 0] * 2


@pytest.mark.parametrize(
    ("second", "limit"), [("G", 1.329 + 12 * 0.014), ("P", 1.341 + 12 * 0.016)]
)
def test_a_stretched_bond(second, limit):
    found = between(*dipeptide(bond=3.0, second=second))
    assert found["bonds_c_n_loss_mean"] == pytest.approx(3.0 - limit, abs=1e-5)


@pytest.mark.parametrize(
    "parting", [{"asym_id": torch.tensor([1, 2])}, {"residue_index": torch.tensor([0, 2])}]
)
def test_no_bond_joins_two_chains_or_spans_a_gap(parting):
    batch, apart = dipeptide(bond=30.0)
    assert between(batch | parting, apart)["bonds_c_n_loss_mean"] == 0
    # What would be a bond is then a clash.
    batch, touching = dipeptide()
    overlap = between(batch | parting, touching)["clashes_per_atom_loss_sum"]
    assert overlap[0, 2] == pytest.approx(1.7 + 1.55 - 1.5 - 1.329, abs=1e-5)


def test_residues_with_one_number_in_two_chains_clash():
    batch, atoms = dipeptide()
    batch |= {"asym_id": torch.tensor([1, 2]), "residue_index": torch.tensor([7, 7])}
    assert between(batch, atoms)["clashes_per_atom_clash_mask"].sum() == 2


def test_averaging_divides_each_atoms_overlap_by_its_clashes():
    aatype = torch.zeros(4, dtype=torch.long)
    exists = atom14_masks(aatype)["atom14_atom_exists"] * torch.eye(14)[1]
    batch = {"aatype": aatype, "atom14_atom_exists": exists, "residue_index": 2 * torch.arange(4)}
    found = find_structural_violations(batch, torch.zeros(4, 14, 3), 12.0, 1.5)
    assert violation_loss(found, exists) == pytest.approx(3 * 1.9, abs=1e-4)
    assert violation_loss(found, exists, average_clashes=True) == pytest.approx(1.9, abs=1e-4)
