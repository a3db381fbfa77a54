"""The tiled losses, with their hand-written gradients, against the supplement's formulas."""

import pytest
import torch
from torch.testing import assert_close

from openfold.geometry.rigid import Rigid
from openfold.losses import tiles
from openfold.losses.aligned_error import compute_fape
from openfold.losses.clashes import between_residue_clashes
from openfold.losses.renaming import alt_naming_is_better
from openfold.np import residue_constants as rc
from tests.losses import cases


@pytest.fixture(autouse=True, params=[1, 120, 9000, 2**18], ids="{} pairs".format)
def _tile_size(request, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_PAIRS", request.param)


def assert_same_with_gradients(actual, expected, inputs):
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    weights = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(y, inputs, weights, retain_graph=True) for y in (actual, expected)
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("clamp", [None, 10.0, torch.tensor([8.0, torch.inf])])
@pytest.mark.parametrize("with_pairs", [False, True])
def test_fape(clamp, with_pairs):
    inputs = [
        cases.random_frames(3, 2, 7).to_tensor_4x4(),
        cases.random_frames(2, 7).to_tensor_4x4(),
        5 * torch.randn(3, 2, 9, 3),
        5 * torch.randn(2, 9, 3),
    ]
    frames, true_frames = (Rigid.from_tensor_4x4(x.requires_grad_()) for x in inputs[:2])
    points, true_points = (x.requires_grad_() for x in inputs[2:])
    frames_mask, points_mask, pairs = (
        (torch.rand(shape) > 0.3).float() for shape in ((2, 7), (2, 9), (2, 7, 9))
    )

    local = frames[..., None].invert_apply(points[..., None, :, :])
    true_local = true_frames[..., None].invert_apply(true_points[..., None, :, :])
    error = ((local - true_local).square().sum(-1) + 1e-4).sqrt()
    if clamp is not None:
        error = error.clamp(max=torch.as_tensor(clamp)[..., None, None])
    mask = frames_mask[..., None] * points_mask[..., None, :] * (pairs if with_pairs else 1)
    expected = (error * mask).sum((-2, -1)) / (mask.sum((-2, -1)) + 1e-4) / 10

    arguments = frames, true_frames, frames_mask, points, true_points, points_mask, 10.0
    actual = compute_fape(*arguments, pairs if with_pairs else None, clamp, eps=1e-4)
    assert_same_with_gradients(actual, expected, inputs)


def test_clashes():
    aatype = torch.randint(21, (2, 9))
    exists = torch.tensor(rc.restype_atom14_mask)[aatype] * (torch.rand(2, 9, 14) > 0.1)
    atoms = (1.5 * torch.randn(2, 9, 14, 3)).requires_grad_()
    index = torch.tensor([0, 1, 2, 5, 6, 7, 8, 20, 21])
    bonded = (index[:, None] + 1 == index).expand(2, 9, 9)

    # Axes: sample, residue i, atom of i, residue j, atom of j; each pair once.
    mask = torch.einsum("bip,bjq,ij->bipjq", exists, exists, (index[:, None] < index).float())
    mask[:, :, 2, :, 0] *= ~bonded
    mask[:, :, 5, :, 5] = 0
    radius = torch.tensor(rc.restype_atom14_radius)[aatype]
    length = (atoms[:, :, :, None, None] - atoms[:, None, None]).square().sum(-1).add(1e-10).sqrt()
    overlap = mask * (radius[..., None, None] + radius[:, None, None] - 1.5 - length).relu()

    found = between_residue_clashes(atoms, exists, aatype, bonded, 1.5)
    per_atom, clashing = overlap.sum((1, 2)) + overlap.sum((3, 4)), (overlap > 0).float()
    assert_same_with_gradients(found["clashes_per_atom_loss_sum"], per_atom, [atoms])
    assert_close(found["clashes_per_atom_num_clash"], clashing.sum((1, 2)) + clashing.sum((3, 4)))
    assert_close(found["clashes_mean_loss"], overlap.flatten(1).sum(1) / mask.flatten(1).sum(1))


def test_renaming():
    sample = cases.random_sample(42, missing=0.2)
    predicted = sample["atom14_gt_positions"] + 2 * torch.randn(42, 14, 3)
    ambiguous = sample["atom14_atom_is_ambiguous"]

    def all_distances(atoms):
        return (atoms.reshape(-1, 1, 3) - atoms.reshape(-1, 3)).norm(dim=-1)

    def error(naming):
        exists = sample[f"atom14_{naming}_exists"]
        mask = (exists * ambiguous).reshape(-1, 1) * (exists * (1 - ambiguous)).flatten()
        difference = all_distances(predicted) - all_distances(sample[f"atom14_{naming}_positions"])
        return (mask * difference.abs()).reshape(42, -1).sum(-1)

    expected = error("alt_gt") < error("gt")
    assert 0 < expected.sum() < ambiguous.amax(-1).sum()
    assert torch.equal(alt_naming_is_better(sample, predicted), expected)
