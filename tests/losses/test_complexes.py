import pytest
import torch
from torch.testing import assert_close

from openfold.config import model_config
from openfold.features import RES, crop
from openfold.geometry.rigid import Rigid
from openfold.losses.center_of_mass import chain_center_of_mass_loss
from openfold.losses.permutation import align_ground_truth
from openfold.losses.total import AlphaFoldLoss
from tests.losses import cases

LENGTH = 7
LOSS = AlphaFoldLoss(model_config("tiny_multimer").loss)
COMPLEXES = [
    ([1, 1], [1, 0]),
    ([1, 2, 1, 2], [2, 1, 0, 3]),
    ([1, 1, 1, 2], [1, 2, 0, 3]),
    ([1] * 6, [4, 2, 5, 0, 1, 3]),
]


def rows_of(order):
    return (LENGTH * torch.tensor(order)[:, None] + torch.arange(LENGTH)).flatten()


def with_truth_swapped(sample, order):
    """The same complex as a file with its chains in another order would give it."""
    rows = rows_of(order)
    positions, mask = sample["gt_all_atom_positions"][rows], sample["gt_all_atom_mask"][rows]
    swapped = sample | cases.labelled(sample["aatype"], positions, mask)
    return swapped | {
        "residue_index": sample["residue_index"],
        "gt_all_atom_positions": swapped["all_atom_positions"],
        "gt_all_atom_mask": mask,
    }


def score(parameters, sample):
    return LOSS.per_sample(cases.outputs(parameters, sample), sample, every_term=True)


def moved(pose):
    frames = cases.random_frames(1, spread=30.0).compose(Rigid.from_tensor_7(pose[0]))
    return frames.to_tensor_7(), pose[1]


@pytest.mark.parametrize(("entities", "order"), COMPLEXES)
@pytest.mark.parametrize("cropped", [False, True])
def test_swapping_identical_true_chains_changes_no_loss(entities, order, cropped):
    sample, _ = cases.random_complex(entities, LENGTH)
    length = len(sample["aatype"])
    sample["gt_all_atom_mask"] = sample["all_atom_mask"] * (torch.rand(length, 1) > 0.2)
    keep = torch.arange(2, 12) if cropped else torch.arange(length)
    parameters = cases.random_parameters(len(keep), classes=22)
    swapped = crop(with_truth_swapped(sample, order), RES, keep)
    assert_close(score(parameters, swapped), score(parameters, crop(sample, RES, keep)))


@pytest.mark.parametrize(("entities", "order"), COMPLEXES)
@pytest.mark.parametrize("cropped", [False, True])
def test_a_perfect_prediction_with_the_copies_swapped_is_perfect(entities, order, cropped):
    sample, pose = cases.random_complex(entities, LENGTH)
    keep = torch.arange(5, 13) if cropped else torch.arange(len(sample["aatype"]))
    swapped = crop(with_truth_swapped(sample, order), RES, keep)
    parameters = cases.random_parameters(len(keep), pose=[x[keep] for x in moved(pose)], classes=22)
    terms = score(parameters, swapped)
    assert terms["fape"] < 2e-3
    assert max(terms["supervised_chi"], terms["drmsd"], terms["chain_center_of_mass"]) < 1e-4
    unaligned = {name: value for name, value in swapped.items() if not name.startswith("gt_")}
    assert score(parameters, unaligned)["fape"] > 0.3


def test_a_chain_whose_copy_is_unresolved_does_not_take_anothers_labels():
    sample, pose = cases.random_complex([1, 1, 2], LENGTH)
    sample["gt_all_atom_mask"] = sample["all_atom_mask"] * (sample["asym_id"] != 1)[:, None]
    out = {"final_atom_positions": cases.atoms_of(moved(pose), sample["aatype"])}
    aligned = align_ground_truth(out, with_truth_swapped(sample, [1, 0, 2]))
    assert torch.equal(aligned["all_atom_mask"], sample["gt_all_atom_mask"])
    assert torch.equal(
        aligned["all_atom_positions"][LENGTH:], sample["all_atom_positions"][LENGTH:]
    )


def test_different_chains_are_never_exchanged():
    sample, _ = cases.random_complex([1, 2, 3, 3], LENGTH)
    out = {"final_atom_positions": sample["all_atom_positions"][rows_of([1, 0, 2, 3])]}
    aligned = align_ground_truth(out, sample)
    first_two = slice(2 * LENGTH)
    assert_close(aligned["all_atom_positions"][first_two], sample["all_atom_positions"][first_two])
    assert not any(name.startswith("gt_") for name in aligned)


def test_shifting_one_chain_costs_in_the_interface_term_alone():
    sample, (frames, angles) = cases.random_complex([1, 2], LENGTH)
    config = model_config("tiny_multimer").loss
    config.fape.sidechain.weight = 0.0
    for shift, interface_error in ((12.0, 12 / 20), (50.0, 30 / 20)):
        apart = frames.clone()
        apart[LENGTH:, 4] += shift
        out = cases.outputs(cases.random_parameters(14, pose=(apart, angles), classes=22), sample)
        fape = AlphaFoldLoss(config).per_sample(out, sample)["fape"]
        assert fape == pytest.approx(0.5 * interface_error + 0.5 * 0.01 / 10, abs=1e-4)


@pytest.mark.parametrize(("distance", "shortfall"), [(50, 0), (27, 0), (16, 10)])
def test_centre_of_mass_loss_punishes_only_chains_that_are_too_close(distance, shortfall):
    asym_id = torch.tensor([1, 1, 2, 2, 2, 3])
    mask = torch.tensor([1.0, 1, 1, 1, 1, 0])[:, None].expand(6, 37)

    def atoms(distance):
        along_x = torch.tensor([-1.0, 1, distance - 2, distance, distance + 2, distance])
        return (along_x[:, None] * torch.eye(3)[0])[:, None].expand(6, 37, 3)

    batch = {"asym_id": asym_id, "all_atom_mask": mask, "all_atom_positions": atoms(30)}
    # Two of the four ordered pairs of resolved chains are of different chains.
    expected = (shortfall / 20) ** 2 * 2 / 4
    assert chain_center_of_mass_loss(atoms(distance), batch, -4.0) == pytest.approx(expected)
