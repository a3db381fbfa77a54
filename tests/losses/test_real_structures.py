"""Haemoglobin, from its mmCIF file through the feature pipeline to the losses."""

import numpy as np
import pytest
import torch

from openfold.config import model_config
from openfold.data.readers.structure import read_structure
from openfold.data.records import ChainData, Msa, Templates, encode_sequence
from openfold.features import select_pass
from openfold.losses.permutation import align_ground_truth
from openfold.losses.violations import find_structural_violations, violation_loss
from openfold.metrics.summary import structure_metrics
from tests.data.made_up_chains import batch_of
from tests.losses.cases import random_frames
from tests.support import shared_path

CONFIG = model_config("tiny_multimer", train=True)


@pytest.fixture(scope="module")
def chains():
    result = {}
    for name, chain in read_structure(shared_path("data/pdb_set/mmcif/2hhb.cif.gz")).chains.items():
        query = encode_sequence(chain.sequence)[None]
        msa, templates = Msa(query, np.zeros_like(query)), Templates.empty(len(chain.sequence))
        result[name] = ChainData(name, name, chain.sequence, msa, None, templates, chain, 1.74)
    return result


def crop_of(chains, order, seed):
    return select_pass(batch_of([chains[name] for name in order], CONFIG, seed=seed, passes=1), -1)


@pytest.mark.parametrize("seed", range(4))
def test_a_crop_is_matched_to_the_copies_that_it_came_from(chains, seed):
    batch, other_file = crop_of(chains, "ABCD", seed), crop_of(chains, "ADCB", seed)
    predicted = random_frames().apply(batch["all_atom_positions"])
    truth = {name: value for name, value in other_file.items() if name.startswith("gt_")}
    aligned = align_ground_truth({"final_atom_positions": predicted}, batch | truth)
    metrics = structure_metrics(
        predicted, aligned["all_atom_positions"], aligned["all_atom_mask"], superpose=True
    )
    assert metrics["alignment_rmsd"] < 1e-3
    assert torch.equal(aligned["chi_angles_sin_cos"], batch["chi_angles_sin_cos"])


def test_a_crystal_structure_has_next_to_no_violation(chains):
    batch = crop_of(chains, "ABCD", 0)
    resolved = batch["atom14_gt_exists"]
    batch["atom14_atom_exists"] = resolved
    true = batch["atom14_gt_positions"]
    losses = [
        violation_loss(find_structural_violations(batch, atoms, 12.0, 1.5), resolved)
        for atoms in (true, 0.7 * true)
    ]
    assert losses[0] < 0.02 < 0.2 < losses[1]
