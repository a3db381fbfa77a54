"""The random steps against plain versions and the distributions of the supplement."""

import numpy as np
import pytest
import torch
from ml_collections import ConfigDict

from openfold.config import model_config
from openfold.data import data_transforms as dt
from openfold.data.records import GAP
from openfold.data.transforms import clustering, crops, msa
from openfold.data.transforms.templates import choose_templates

DATA = model_config("initial_training").data


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_block_deletion_keeps_the_query_and_removes_runs(rng):
    draws = [msa.surviving_rows(1000, DATA.block_delete_msa, rng) for _ in range(300)]
    assert all(rows[0] == 0 for rows in draws)
    # A row past the first 30% survives each of five blocks with probability 0.7.
    assert np.mean([np.mean(np.isin([400, 700, 950], rows)) for rows in draws]) == pytest.approx(
        0.7**5, abs=0.04
    )
    holes = np.concatenate([np.diff(rows) - 1 for rows in draws])
    assert holes[holes > 0].min() >= 299
    assert msa.surviving_rows(1, DATA.block_delete_msa, rng).tolist() == [0]


def test_the_number_of_blocks_can_be_drawn(rng):
    settings = ConfigDict(
        {"num_blocks": 1, "msa_fraction_per_block": 0.5, "randomize_num_blocks": True}
    )
    whole = [len(msa.surviving_rows(100, settings, rng)) == 100 for _ in range(400)]
    assert np.mean(whole) == pytest.approx(0.5, abs=0.08)


def test_masked_sites_follow_the_four_way_mixture(rng):
    tokens = np.full((200, 200), GAP, dtype=np.uint8)
    sites = rng.random(tokens.shape) < 0.5
    settings = ConfigDict({"uniform_prob": 0.1, "profile_prob": 0.2, "same_prob": 0.3})
    corrupted = msa.corrupt(tokens, sites, np.full(sites.sum(), 20), settings, rng)
    assert (corrupted[~sites] == GAP).all()
    shares = np.bincount(corrupted[sites]) / sites.sum()
    np.testing.assert_allclose(shares[20:], [0.2, 0.3, 0.4], atol=0.015)
    np.testing.assert_allclose(shares[:20], 0.005, atol=0.002)


def test_profile_draws_follow_their_column(rng):
    tokens = np.array([[1, 5], [1, 5], [1, 5], [2, 5]], dtype=np.uint8)
    drawn = msa.draw_from_columns(tokens, np.tile([0, 1], 2000), rng)
    assert (drawn[1::2] == 5).all()
    assert (drawn[::2] == 1).mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(("rows", "width", "clusters"), [(0, 9, 3), (7, 600, 4), (900, 5, 400)])
def test_agreement_is_the_count_of_equal_residues(rng, rows, width, clusters):
    tokens = rng.integers(22, size=(rows, width), dtype=np.uint8)
    centres = rng.integers(23, size=(clusters, width), dtype=np.uint8)
    tokens[:1] = centres[0] = 3  # more matches than a byte holds
    tokens[1:3, :300] = GAP
    expected = ((tokens[:, None] == centres) & (centres < GAP)).sum(axis=-1)
    np.testing.assert_array_equal(clustering.agreement(tokens, centres), expected)


def test_ties_go_to_the_first_centre_or_are_shared():
    centres = np.array([[0, 1], [2, 3], [2, 4]], dtype=np.uint8)
    rows = np.array([[2, 9], [0, 9]], dtype=np.uint8)
    assert clustering.assign(rows, centres, share_ties=False).clusters.tolist() == [1, 0]
    shared = clustering.assign(rows, centres, share_ties=True)
    assert np.stack(shared, axis=1).tolist() == [[0, 1, 2], [0, 2, 2], [1, 0, 1]]


@pytest.mark.parametrize(("clamped", "mean"), [(True, 10.0), (False, 5.0)])
def test_crop_starts(rng, clamped, mean):
    starts = [crops.chain_crop(30, 10, clamped, rng)[0] for _ in range(3000)]
    assert set(starts) == set(range(21))
    assert np.mean(starts) == pytest.approx(mean, abs=0.35)


def test_contiguous_crop_takes_one_stretch_of_each_chain(rng):
    lengths = [3, 40, 12, 25]
    chain = np.repeat(np.arange(4), lengths)
    seen = set()
    for size in rng.integers(1, 80, size=300):
        crop = crops.contiguous_crop(lengths, size, rng)
        assert len(np.unique(crop)) == len(crop) == size
        assert (np.diff(crop)[np.diff(chain[crop]) == 0] == 1).all()
        seen |= set(crop)
    assert seen == set(range(80))


def test_spatial_crop_is_a_ball_around_the_interface(rng):
    # Two straight chains end to end; unresolved residues sit at the origin, between them.
    x = np.concatenate([np.arange(-30, 0), np.arange(1, 31)]) * 3.8
    ca = np.stack([x, 0 * x, 0 * x], axis=1)
    resolved = np.arange(60) >= 3
    ca[~resolved] = 0
    chain = np.repeat([0, 1], 30)
    found = {tuple(crops.spatial_crop(ca, resolved, chain, 6, 10.0, rng)) for _ in range(30)}
    assert found == {tuple(range(26, 32)), tuple(range(28, 34))}
    assert crops.spatial_crop(ca, resolved, chain, 6, 7.0, rng) is None
    assert crops.spatial_crop(ca, resolved & False, chain, 6, 10.0, rng) is None


def test_training_takes_a_random_number_of_the_top_twenty_templates(rng):
    draws = [choose_templates(30, DATA.train, rng) for _ in range(1500)]
    assert {rank for draw in draws for rank in draw} == set(range(20))
    np.testing.assert_allclose(np.bincount([len(d) for d in draws]) / 1500, [0.2] * 5, atol=0.04)
    assert choose_templates(0, DATA.train, rng) == []
    assert choose_templates(30, DATA.predict, rng) == [0, 1, 2, 3]


def upstream_pass(seed):
    """The order in which upstream and AlphaFlow chain the transforms."""
    torch.manual_seed(seed)
    tokens = (torch.arange(60)[:, None] + torch.zeros(30, dtype=torch.long)) % 3
    protein = {
        "aatype": tokens[0],
        "msa": tokens,
        "deletion_matrix": torch.arange(60.0)[:, None].repeat(1, 30),
        "between_segment_residues": torch.zeros(30),
        "residue_index": torch.arange(30),
        "seq_length": torch.tensor(30),
        "template_mask": torch.ones(3),
        "is_distillation": torch.tensor(1.0),
    }
    shapes = {
        "msa_feat": [dt.NUM_MSA_SEQ, dt.NUM_RES, None],
        "true_msa": [dt.NUM_MSA_SEQ, dt.NUM_RES],
        "bert_mask": [dt.NUM_MSA_SEQ, dt.NUM_RES],
        "extra_deletion_matrix": [dt.NUM_EXTRA_SEQ, dt.NUM_RES],
        "residue_index": [dt.NUM_RES],
        "template_mask": [dt.NUM_TEMPLATES],
        "seq_length": [],
    }
    blocks = ConfigDict(
        {"num_blocks": 1, "msa_fraction_per_block": 0.2, "randomize_num_blocks": False}
    )
    for transform in (
        dt.make_msa_mask,
        dt.make_hhblits_profile,
        dt.block_delete_msa(blocks),
        dt.sample_msa_distillation(40),
        dt.sample_msa(8, keep_extra=True),
        dt.make_masked_msa(DATA.common.masked_msa, 0.5),
        dt.nearest_neighbor_clusters(),
        dt.summarize_clusters(),
        dt.crop_extra_msa(5),
        dt.make_msa_feat(),
        dt.select_feat(list(shapes)),
        dt.random_crop_to_size(20, 2, shapes),
        dt.make_fixed_size(shapes, 10, 6, 24, 4),
    ):
        protein = transform(protein)
    return protein


def test_upstream_transforms_chain_into_a_padded_sample():
    protein = upstream_pass(0)
    assert protein["msa_feat"].shape == (10, 24, 49)
    assert protein["template_mask"].tolist() == [1, 1, 0, 0]
    assert protein["seq_length"] == 20
    assert (protein["residue_index"][:20].diff() == 1).all()
    changed = protein["msa_feat"][..., :23].argmax(-1) != protein["true_msa"]
    assert changed.any()
    assert protein["bert_mask"][changed].all()
    assert protein["msa_feat"][0, :, 23].sum() == 0  # the query, whose deletions are 0, is first
    assert len(protein["extra_deletion_matrix"][:5, 0].unique()) == 5
    assert not protein["extra_deletion_matrix"][5].any()


def test_upstream_transforms_follow_the_torch_seed():
    first, again, other = (upstream_pass(seed)["msa_feat"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_upstream_transforms_that_drop_or_hide():
    tokens = torch.tensor([[0, GAP, 4]])
    protein = {
        "msa": tokens,
        "aatype": tokens[0] % GAP,
        "extra_msa": tokens,
        "template_mask": torch.ones(3),
    }
    for transform in (
        dt.randomly_replace_msa_with_unknown(1.0),
        dt.delete_extra_msa,
        dt.crop_templates(1),
    ):
        protein = transform(protein)
    assert {name: value.tolist() for name, value in protein.items()} == {
        "msa": [[20, GAP, 20]],
        "aatype": [20, 20, 20],
        "template_mask": [1.0],
    }
