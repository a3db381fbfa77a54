"""Upstream's geometry, loss and metric names, called the way other projects call them."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from openfold.utils import feats, loss, rigid_utils, tensor_utils, validation_metrics
from openfold.utils.rigid_utils import Rigid, Rotation
from openfold.utils.superimposition import superimpose
from torch.testing import assert_close

from openfold.config import model_config
from openfold.geometry.atoms import atom14_masks
from openfold.np import residue_constants as rc
from openfold.np.protein import Protein, from_pdb_string, to_pdb
from tests.losses import cases


@pytest.fixture
def sample():
    torch.manual_seed(0)
    return cases.random_sample(20, missing=0.0)


def test_esmfold_scores_and_writes_its_output(sample):
    logits, lengths = torch.randn(2, 20, 20, 64), [20, 12]
    # ESMFold misspells max_bin, and stacks scalars.
    ptm = torch.stack(
        [
            loss.compute_tm(own[None, :n, :n], max_bins=31, no_bins=64)
            for own, n in zip(logits, lengths, strict=True)
        ]
    )
    assert_close(ptm, loss.compute_tm(logits, torch.arange(20) < torch.tensor(lengths)[:, None]))
    errors = loss.compute_predicted_aligned_error(logits, max_bin=31, no_bins=64)
    assert errors["predicted_aligned_error"].shape == (2, 20, 20)
    assert_close(loss.compute_plddt(torch.zeros(3, 50)), torch.full((3,), 50.0))

    atom37 = feats.atom14_to_atom37(sample["atom14_gt_positions"], sample)
    arrays = tensor_utils.tensor_tree_map(lambda x: x.numpy(), sample)
    protein = Protein(
        aatype=arrays["aatype"],
        atom_positions=atom37.numpy(),
        atom_mask=arrays["atom37_atom_exists"],
        residue_index=arrays["residue_index"] + 1,
        b_factors=np.full((20, 37), 90.0),
        chain_index=None,
    )
    read = from_pdb_string(to_pdb(protein))
    np.testing.assert_allclose(read.atom_positions, arrays["all_atom_positions"], atol=1e-3)


def test_framediff_builds_atoms_from_frames_and_its_own_tables(sample):
    aatype = sample["aatype"][None]
    frames = Rigid.from_tensor_4x4(sample["backbone_rigid_tensor"][None].double())
    frames = Rigid.from_tensor_7(frames.to_tensor_7()).apply_trans_fn(lambda x: x * 0.1)
    angles = torch.cat([cases.random_pose(20)[1][:, :3], sample["chi_angles_sin_cos"]], -2)[None]
    default = torch.tensor(rc.restype_rigid_group_default_frame)
    groups = feats.torsion_angles_to_frames(frames.scale_translation(10), angles, aatype, default)

    group_idx, mask = torch.tensor(rc.restype_atom14_to_rigid_group), rc.restype_atom14_mask
    ideal = torch.tensor(rc.restype_atom14_rigid_group_positions)
    own_group = torch.nn.functional.one_hot(group_idx[aatype], 8)
    to_global = (groups[..., None, :] * own_group).map_tensor_fn(lambda x: torch.sum(x, dim=-1))
    atom14 = to_global.apply(ideal[aatype]) * torch.tensor(mask)[aatype][..., None]

    not_oxygen = torch.arange(14) != 3  # it follows psi, which is random here
    expected = sample["atom14_gt_positions"][:, not_oxygen]
    assert_close(atom14[0][:, not_oxygen], expected, atol=5e-3, rtol=0)
    tables = default, group_idx, torch.tensor(mask), ideal
    assert_close(
        feats.frames_and_literature_positions_to_atom14_pos(groups, aatype, *tables), atom14
    )


def test_framediff_and_bioemu_take_relative_rotations(sample):
    matrices = sample["backbone_rigid_tensor"][:, :3, :3]
    first, second = Rotation(rot_mats=matrices[:10]), Rotation(rot_mats=matrices[10:], quats=None)
    inverse = rigid_utils.invert_quat(rigid_utils.rot_to_quat(matrices[:10]))
    relative = Rotation(quats=rigid_utils.quat_multiply(inverse, second.get_quats()))
    assert_close(relative.get_rot_mats(), first.invert().compose_r(second).get_rot_mats())
    assert Rigid(rots=relative, trans=torch.zeros(10, 3)).to_tensor_7().shape == (10, 7)


def test_alphaflow_computes_its_losses(sample):
    config = model_config("finetuning_ptm").loss
    batch = tensor_utils.tensor_tree_map(lambda x: x[None], sample)
    out = cases.outputs({k: v[None] for k, v in cases.random_parameters(20).items()}, batch)
    _, expected = loss.AlphaFoldLoss(config)(out, batch, _return_breakdown=True)

    atom14 = out["sm"]["positions"][-1]
    found = loss.find_structural_violations(batch, atom14, **config.violation)
    batch.update(loss.compute_renamed_ground_truth(batch, atom14))
    assert_close(loss.violation_loss(found, **{**batch, **config.violation}), expected["violation"])
    assert batch["renamed_atom14_gt_positions"].shape == (1, 20, 14, 3)

    frames, mask = Rigid.from_tensor_4x4(batch["backbone_rigid_tensor"]), batch["seq_mask"]
    points = frames.get_trans()
    shifted = points + torch.tensor([3.0, 4.0, 0.0])
    fape = loss.compute_fape(frames, frames, mask, shifted, points, mask, length_scale=10)
    assert_close(fape, torch.tensor([0.5]))


def test_alphaflow_computes_its_metrics(sample):
    true, mask = sample["all_atom_positions"][None], sample["all_atom_mask"][None]
    predicted = cases.random_frames().apply(true)
    assert loss.lddt_ca(predicted, true, mask, eps=1e-8, per_residue=False) == pytest.approx(1)
    ca, true_ca, ca_mask = predicted[..., 1, :], true[..., 1, :], mask[..., 1]
    assert_close(loss.lddt(ca, true_ca, ca_mask[..., None]), torch.ones(1, 20))
    moved, rmsd = superimpose(true_ca, ca, ca_mask)
    assert max(rmsd, validation_metrics.drmsd(ca, true_ca, mask=ca_mask)) < 1e-4
    assert validation_metrics.gdt_ts(moved, true_ca, ca_mask) == 1
    assert validation_metrics.gdt_ha(moved + 0.4, true_ca, ca_mask) == 0.75


def test_pseudo_beta_fn_returns_a_mask_only_when_given_one(sample):
    aatype, positions = sample["aatype"], sample["all_atom_positions"]
    assert_close(feats.pseudo_beta_fn(aatype, positions, None), sample["pseudo_beta"])
    _, mask = feats.pseudo_beta_fn(aatype, positions, atom14_masks(aatype)["atom37_atom_exists"])
    assert mask.all()


def test_tensor_helpers():
    x = torch.arange(24.0).reshape(2, 3, 4)
    nest = tensor_utils.tensor_tree_map(lambda t: t[..., -1], OrderedDict(b=[x, "name"], a=(x,)))
    assert list(nest) == ["b", "a"]
    assert (nest["b"][0].shape, nest["b"][1], nest["a"][0].shape) == ((2, 3), "name", (2, 3))
    assert torch.equal(tensor_utils.permute_final_dims(x, (1, 0)), x.mT)
    assert tensor_utils.flatten_final_dims(x, 2).shape == (2, 12)
    mean = tensor_utils.masked_mean(torch.tensor([1, 0, 0, 1]), x, dim=-1)
    assert_close(mean, x[..., 0] + 1.5, rtol=1e-4, atol=0)
