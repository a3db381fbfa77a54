import gemmi
import pytest
import torch
from torch.testing import assert_close

from openfold.geometry.atoms import atom14_masks
from openfold.geometry.labels import structure_labels
from openfold.geometry.torsions import torsion_angles
from openfold.losses.violations import find_structural_violations
from openfold.np import residue_constants as rc
from tests.losses import cases

AATYPE = torch.arange(21)
MASK = atom14_masks(AATYPE)["atom37_atom_exists"]


@pytest.fixture
def built():
    torch.manual_seed(0)
    backbone, angles = cases.random_frames(21), cases.random_pose(21)[1]
    return angles, *cases.build_atoms(backbone, angles, AATYPE)


def test_labels_recover_what_the_atoms_were_built_from(built):
    angles, frames, atom14, atom37 = built
    labels = structure_labels(AATYPE, atom37, MASK)
    chis, groups = labels["chi_mask"] > 0, labels["rigidgroups_gt_exists"] > 0
    assert labels["chi_mask"].tolist() == [*rc.chi_angles_mask, [0] * 4]
    assert_close(labels["chi_angles_sin_cos"][chis], angles[:, 3:][chis], atol=2e-3, rtol=0)
    expected = frames.to_tensor_4x4()[groups]
    assert_close(labels["rigidgroups_gt_frames"][groups], expected, atol=2e-3, rtol=0)
    assert_close(labels["atom14_gt_positions"], atom14)
    glycine = rc.restype_order["G"]
    assert_close(labels["pseudo_beta"][[0, glycine]], atom37[[0, glycine], [3, 1]])


def test_backbone_torsions_agree_with_gemmi(built):
    atom37 = built[-1]
    found = torsion_angles(AATYPE, atom37, MASK)
    at = [[gemmi.Position(*xyz) for xyz in residue] for residue in atom37[3:5, :5].tolist()]
    (_, last_ca, last_c, _, _), (n, ca, c, _, o) = at
    paths = (last_ca, last_c, n, ca), (last_c, n, ca, c), (n, ca, c, o)
    angles = torch.tensor([gemmi.calculate_dihedral(*path) for path in paths])
    angles[2] += torch.pi
    expected = torch.stack([angles.sin(), angles.cos()], -1)
    assert_close(found["torsion_angles_sin_cos"][4, :3], expected, atol=1e-4, rtol=0)
    assert found["torsion_angles_mask"][:2, :3].tolist() == [[0, 0, 1], [1, 1, 1]]


def test_ideal_atoms_keep_to_the_bond_table():
    # Two independent tables, so a slip in either shows. Proline's ring closes at other torsions.
    aatype = AATYPE[rc.restype_order["P"] != AATYPE]
    trans = torch.tensor([0.0, -1.0]).expand(20, 7, 2)
    atom14 = cases.build_atoms(cases.random_frames(20), trans, aatype)[1]
    batch = atom14_masks(aatype) | {"aatype": aatype, "residue_index": torch.arange(20)}
    found = find_structural_violations(batch, atom14, 4.0, 1.5)
    assert not found["within_residues"]["per_atom_violations"].any()
