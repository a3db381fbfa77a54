import pytest
import torch

from openfold.execution.padding import without_padding
from openfold.ops.policy import ExecutionPolicy


def padded_batch(sizes):
    """MSA and pair tensors, and their masks, for samples of (rows, residues)."""
    depth, length = map(max, zip(*sizes, strict=True))
    msa_mask, pair_mask = (torch.zeros(len(sizes), rows, length) for rows in (depth, length))
    for sample, (rows, residues) in enumerate(sizes):
        msa_mask[sample, :rows, :residues] = pair_mask[sample, :residues, :residues] = 1
    masks = msa_mask, pair_mask
    return tuple(torch.rand(*mask.shape, 2) + 1 for mask in masks), masks


def doubled(state, masks, **policy):
    """The results of doubling the state, and the MSA's shape in each call."""
    shapes = []

    def run(parts, part_masks):
        assert [x.shape[:3] for x in parts] == [mask.shape for mask in part_masks]
        shapes.append(tuple(parts[0].shape[:3]))
        return tuple(2 * x for x in parts)

    return without_padding(run, state, masks, ExecutionPolicy(**policy)), shapes


def test_samples_run_at_their_own_size_and_equal_neighbours_together():
    state, masks = padded_batch([(3, 9), (5, 4), (5, 4), (0, 0)])
    results, shapes = doubled(state, masks)
    assert shapes == [(1, 3, 9), (2, 5, 4), (1, 1, 1)]
    for result, x, mask in zip(results, state, masks, strict=True):
        assert result.shape == x.shape
        assert torch.equal(result[:3], (2 * x * mask[..., None])[:3])


def test_a_hole_in_a_mask_is_not_padding():
    state, masks = padded_batch([(4, 9), (4, 5)])
    masks[0][1, 1] = masks[0][1, :, 2] = masks[1][1, 2] = masks[1][1, :, 2] = 0
    assert doubled(state, masks)[1] == [(1, 4, 9), (1, 4, 5)]


@pytest.mark.parametrize(
    ("sizes", "policy"),
    [
        ([(4, 20), (4, 19)], {}),
        ([(4, 20), (2, 5)], {"skip_padding": False}),
        ([(4, 20), (2, 5)], {"backend": "reference"}),
        ([(4, 20), (2, 5)], {"compile": True}),
    ],
)
def test_a_batch_stays_whole_if_little_is_padding_or_the_policy_says_so(sizes, policy):
    assert doubled(*padded_batch(sizes), **policy)[1] == [(2, 4, 20)]
