import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from torch.testing import assert_close

from openfold.metrics.deviation import drmsd, superimpose
from openfold.metrics.lddt import lddt
from openfold.metrics.summary import structure_metrics
from tests.losses.cases import random_frames
from tests.support import require_module


def noisy_pair(length, seed=0):
    torch.manual_seed(seed)
    true = (2.2 * torch.randn(length, 3)).cumsum(0)
    return random_frames().apply(true + torch.randn(length, 3)), true


def as_atom37(points):
    return points.unsqueeze(-2).expand(*points.shape[:-1], 37, 3)


def test_lddt_agrees_with_biotite():
    structure = require_module("biotite.structure")
    predicted, true = noisy_pair(60)
    mask = torch.rand(60) > 0.2
    reference = structure.AtomArray(int(mask.sum()))
    reference.coord, reference.res_id = true[mask].numpy(), np.arange(len(reference))
    whole = structure.lddt(reference, predicted[mask].numpy())
    by_residue = structure.lddt(reference, predicted[mask].numpy(), aggregation="residue")
    assert 0.3 < whole < 0.9
    assert lddt(predicted, true, mask, per_residue=False) == pytest.approx(whole, abs=1e-6)
    np.testing.assert_allclose(lddt(predicted, true, mask)[mask], by_residue, atol=1e-6)


@pytest.mark.parametrize("mirror", [1, -1])
def test_superposition_agrees_with_biotite_and_never_reflects(mirror):
    structure = require_module("biotite.structure")
    predicted, true = noisy_pair(40)
    predicted, mask = mirror * predicted, torch.rand(40) > 0.2
    expected, _ = structure.superimpose(true[mask].numpy(), predicted[mask].numpy())
    moved, rmsd = superimpose(true, predicted, mask)
    np.testing.assert_allclose(moved[mask], expected, atol=1e-3)
    assert rmsd == pytest.approx(structure.rmsd(true[mask].numpy(), expected), abs=1e-4)


def test_drmsd():
    predicted, true = noisy_pair(30)
    mask = torch.rand(30) > 0.2
    expected = np.sqrt(np.mean((pdist(predicted[mask]) - pdist(true[mask])) ** 2))
    assert drmsd(predicted, true, mask) == pytest.approx(expected, rel=1e-5)


def test_gdt_counts_residues_within_each_cutoff():
    # Opposite points move outward together, which leaves the best fit where it is.
    true = 20 * torch.cat([torch.eye(3), -torch.eye(3)])
    predicted = true * (1 + torch.tensor([0.7, 3.0, 9.0]) / 20)
    metrics = structure_metrics(as_atom37(predicted), as_atom37(true), torch.ones(6, 37), True)
    assert metrics["gdt_ts"] == pytest.approx((1 + 1 + 2 + 2) / 12)
    assert metrics["gdt_ha"] == pytest.approx((0 + 1 + 1 + 2) / 12)


def test_a_padded_batch_has_the_metrics_of_each_chain_alone():
    lengths = (70, 88, 0)
    pairs = [noisy_pair(90, seed) for seed in range(3)]
    predicted, true = (as_atom37(torch.stack(part)) for part in zip(*pairs, strict=True))
    mask = (torch.arange(90) < torch.tensor(lengths)[:, None])[..., None].expand(3, 90, 37).float()
    together = structure_metrics(predicted, true, mask, superpose=True)
    assert list(together) == ["lddt_ca", "drmsd_ca", "alignment_rmsd", "gdt_ts", "gdt_ha"]
    for i, n in enumerate(lengths[:2]):
        alone = structure_metrics(predicted[i, :n], true[i, :n], mask[i, :n], superpose=True)
        assert_close({name: value[i] for name, value in together.items()}, alone)
    assert [value[2] for value in together.values()] == [0] * 5


def test_a_diverged_prediction_scores_nan_without_raising():
    predicted, true = noisy_pair(10)
    predicted[3] = torch.nan
    metrics = structure_metrics(as_atom37(predicted), as_atom37(true), torch.ones(10, 37), True)
    assert metrics["alignment_rmsd"].isnan()
