"""From chains to gradients: neighbours, padding, pose and the order of copies change nothing."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from openfold import features
from openfold.data.collate import collate
from openfold.data.expand import expand
from openfold.data.featurize import featurize
from openfold.data.loading.loaders import ChainSet
from openfold.data.records import Msa
from openfold.data.sources import DataSource
from openfold.losses.permutation import align_ground_truth
from openfold.losses.total import AlphaFoldLoss
from openfold.metrics.summary import structure_metrics
from openfold.model.model import AlphaFold
from openfold.ops.policy import set_policy
from openfold.resources import EXAMPLE_DIR
from tests.support import micro_config, randomize_, shared_path

TOLERANCE = 1e-4
EVERY_LOSS = {
    "globals.dropout": False,
    "data.train.subsample_templates": False,
    "model.heads.tm.enabled": True,
    **{
        f"loss.{name}.weight": 0.1
        for name in ("tm", "violation", "experimentally_resolved", "drmsd")
    },
}

# A CPU cuts the padding off, and a GPU masks it.
back_ends = pytest.mark.parametrize("backend", ["reference", "portable", "portable-masked"])
both_variants = pytest.mark.parametrize("multimer", [False, True], ids=["monomer", "multimer"])


def on_back_end(model, backend):
    name, _, masked = backend.partition("-")
    set_policy(model, replace(model.policy, backend=name, skip_padding=not masked))
    return model


@cache
def network(multimer, backend="portable"):
    model = AlphaFold(micro_config(multimer, overrides=EVERY_LOSS))
    return on_back_end(randomize_(model, seed=0).train(), backend)


def batch_of(model, targets):
    """Each target keeps the draws that it has alone, since its seed is its own."""
    seeds = [sum(len(chain.sequence) for chain in chains) for chains in targets]
    samples = [featurize(c, model.config, "train", s) for c, s in zip(targets, seeds, strict=True)]
    return expand(collate(samples), model.config)


def scores(model, out, batch):
    labels = align_ground_truth(out, features.select_pass(batch, -1))
    resolved = labels["all_atom_mask"] * labels["seq_mask"][..., None]
    atoms = out["final_atom_positions"], labels["all_atom_positions"], resolved
    terms = AlphaFoldLoss(model.config.loss).per_sample(out, labels, every_term=True)
    confidence = {name: out[name] for name in ("ptm_score", "iptm_score") if name in out}
    return terms | structure_metrics(*atoms, superpose=True) | confidence


def step(model, batch):
    """Every loss and metric of each sample, and the gradient of the batch's loss."""
    out = model(batch)
    loss = AlphaFoldLoss(model.config.loss)(out, features.select_pass(batch, -1))
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    gradient = torch.cat([g.flatten() for g in gradients])
    with torch.no_grad():
        return scores(model, out, batch), gradient


def assert_same(result, expected):
    torch.testing.assert_close(result[0], expected[0], rtol=TOLERANCE, atol=1e-6)
    assert expected[1].norm() > 0
    assert (result[1] - expected[1]).norm() <= TOLERANCE * expected[1].norm()


def assert_batch_is_the_mean_of_its_samples(model, targets):
    alone = [step(model, batch_of(model, [chains])) for chains in targets]
    values = {name: torch.cat([result[0][name] for result in alone]) for name in alone[0][0]}
    gradient = torch.stack([result[1] for result in alone]).mean(dim=0)
    assert_same(step(model, batch_of(model, targets)), (values, gradient))
    idle = [name for name, value in values.items() if not value.any()]
    assert set(idle) <= {"gdt_ts", "gdt_ha"}, "a term that is 0 everywhere shows nothing"


@cache
def example_chains():
    folders = (EXAMPLE_DIR / name for name in ("mmcif", "alignments", "template_mmcif"))
    chains = ChainSet(DataSource("train", *folders), micro_config(multimer=True))
    return {chain.name: chain for entry in range(len(chains)) for chain in chains.load(entry)}


def piece(name, start, stop, depth=64, templates=0):
    """A stretch of one of the example's chains."""
    chain, part = example_chains()[name], slice(start, stop)
    assert len(chain.templates) >= templates

    def cut(msa):
        species = None if msa.species is None else msa.species[:depth]
        return Msa(msa.tokens[:depth, part], msa.deletions[:depth, part], species)

    hits, truth = chain.templates, chain.structure
    arrays = {key: getattr(hits, key)[:templates, part] for key in ("aatype", "positions", "mask")}
    return replace(
        chain,
        sequence=chain.sequence[part],
        msa=cut(chain.msa),
        pairing_msa=cut(chain.pairing_msa),
        templates=replace(hits, **arrays, names=hits.names[:templates]),
        structure=replace(truth, positions=truth.positions[part], mask=truth.mask[part]),
    )


def moved(chain, turn=(0.4, -1.9, 0.8), shift=(11.0, -7.0, 5.0)):
    truth = chain.structure
    positions = truth.positions @ Rotation.from_rotvec(turn).as_matrix().T + shift
    positions = (positions * truth.mask[..., None]).astype(np.float32)
    return replace(chain, structure=replace(truth, positions=positions))


def tetramer(length=6):
    alpha, beta = piece("2hhb_A", 30, 30 + length), piece("2hhb_B", 120, 119 + length)
    return [alpha, beta, moved(alpha), moved(beta)]


def example_targets(multimer):
    if multimer:
        dimer = [piece("2gtl_A", 20, 35, templates=2), piece("2gtl_B", 40, 54, templates=1)]
        return [dimer, tetramer(), [piece("2hhb_A", 5, 18, depth=1)]]
    return [
        [piece("2gtl_A", 20, 60, templates=2)],
        [piece("2hhb_A", 5, 18, depth=1)],
        [replace(piece("2gtl_B", 40, 59, depth=9, templates=1), resolution=2.5)],
    ]


@pytest.mark.slow
@back_ends
@both_variants
def test_a_batch_of_the_example_is_the_mean_of_its_samples(multimer, backend):
    model, targets = network(multimer, backend), example_targets(multimer)
    batch = batch_of(model, targets)
    for mask in ("seq_mask", "template_mask", "msa_mask", "extra_msa_mask", "resolution"):
        assert len(batch[mask].reshape(3, -1).sum(dim=1).unique()) > 1, mask
    assert batch["template_mask"].sum(dim=1).min() == 0
    assert_batch_is_the_mean_of_its_samples(model, targets)


@pytest.mark.slow
@back_ends
@pytest.mark.parametrize(
    "names", [("1ubq_A", "1a2c_I", "2crb_A", "4dmd_A"), ("4dmd", "2hhb", "1ubq")]
)
def test_a_batch_of_pdb_entries_is_the_mean_of_its_samples(tmp_path, names, backend):
    root = shared_path("data/pdb_set")
    config = micro_config("_" not in names[0], overrides=EVERY_LOSS)
    config.data.train.crop_size = 40
    (tmp_path / "keep.txt").write_text("\n".join(names))
    folders = (root / name for name in ("mmcif", "alignments", "template_mmcif"))
    chains = ChainSet(DataSource("train", *folders, filter_path=tmp_path / "keep.txt"), config)
    targets = [chains.load(item) for item in range(len(chains))]
    assert len(targets) == len(names)
    model = on_back_end(randomize_(AlphaFold(config), seed=1), backend)
    assert_batch_is_the_mean_of_its_samples(model, targets)


def with_noisy_padding(batch, multimer):
    """Three more entries on every axis, holding valid values that only the masks give away."""
    says_what_is_padding = {"seq_mask", "msa_mask", "extra_msa_mask", "template_mask", "gt_asym_id"}
    grown = {features.RES, features.MSA, features.EXTRA, features.FULL_RES}
    if not multimer:  # whose number of template slots is part of the model
        grown.add(features.TEMPLATE)
    generator = torch.Generator().manual_seed(0)
    padded = {}
    for name, value in batch.items():
        for position, axis in enumerate(features.SCHEMA[name].axes, start=1):
            if axis in grown:
                # Copies of real entries are valid whatever the feature is.
                chosen = torch.randint(value.shape[position], (3,), generator=generator)
                filler = value.index_select(position, chosen)
                value = torch.cat([value, filler * (name not in says_what_is_padding)], position)
        padded[name] = value
    return padded


@pytest.mark.slow
@back_ends
@both_variants
def test_extra_padding_changes_nothing_whatever_fills_it(multimer, backend):
    model = network(multimer, backend)
    batch = batch_of(model, example_targets(multimer))
    assert_same(step(model, with_noisy_padding(batch, multimer)), step(model, batch))


@back_ends
@both_variants
def test_a_chain_with_no_resolved_atoms_gives_finite_losses_and_gradients(multimer, backend):
    model, chain = network(multimer, backend), piece("2hhb_A", 5, 15)
    truth = chain.structure
    blank = replace(truth, positions=0 * truth.positions, mask=np.zeros_like(truth.mask))
    values, gradient = step(
        model, batch_of(model, [[replace(chain, structure=blank)] * (1 + multimer)])
    )
    assert all(value.isfinite().all() for value in values.values())
    assert gradient.isfinite().all()
    assert gradient.any()


@both_variants
@torch.no_grad()
def test_moving_the_true_structure_changes_no_loss(multimer):
    model, targets = network(multimer), example_targets(multimer)
    batch = batch_of(model, targets)
    turned = batch_of(model, [[moved(c, turn=(2, 1, -1)) for c in chains] for chains in targets])
    out = model(batch)
    assert not torch.allclose(turned["all_atom_positions"], batch["all_atom_positions"])
    expected = scores(model, out, batch)
    torch.testing.assert_close(scores(model, out, turned), expected, rtol=TOLERANCE, atol=1e-6)


def swapped(chains, order):
    return [replace(c, structure=chains[n].structure) for c, n in zip(chains, order, strict=True)]


@pytest.mark.parametrize("length", [6, 13], ids=["whole", "cropped"])
@torch.no_grad()
def test_swapping_identical_chains_in_the_truth_changes_no_loss(length):
    config = micro_config(True, overrides=EVERY_LOSS | {"data.train.spatial_crop_prob": 0.0})
    model, chains = randomize_(AlphaFold(config), seed=0), tetramer(length)
    batch = batch_of(model, [chains])
    out = model(batch)
    expected = scores(model, out, batch)
    for order in ([2, 1, 0, 3], [0, 3, 2, 1], [2, 3, 0, 1]):
        other = batch_of(model, [swapped(chains, order)])
        assert not torch.equal(other["all_atom_positions"], batch["all_atom_positions"])
        torch.testing.assert_close(scores(model, out, other), expected, rtol=TOLERANCE, atol=1e-6)


@torch.no_grad()
def test_a_perfect_prediction_with_the_copies_swapped_scores_as_perfect():
    model, chains = network(True), tetramer()
    batch = batch_of(model, [chains])
    truth = batch_of(model, [[moved(chain) for chain in swapped(chains, [2, 1, 0, 3])]])
    out = model(batch)
    out["final_atom_positions"] = truth["all_atom_positions"]
    chi = truth["chi_angles_sin_cos"]
    out["sm"] |= {
        "frames": truth["backbone_rigid_tensor"][None],
        "sidechain_frames": truth["rigidgroups_gt_frames"][None],
        "positions": truth["atom14_gt_positions"][None],
    } | dict.fromkeys(
        ("angles", "unnormalized_angles"), torch.cat([chi[..., :3, :], chi], -2)[None]
    )
    result = scores(model, out, batch)
    for name in ("lddt_ca", "gdt_ha"):
        assert result[name] == pytest.approx(1.0, abs=1e-5)
    for name in ("fape", "drmsd_ca", "alignment_rmsd", "chain_center_of_mass", "supervised_chi"):
        assert result[name] < 0.01, name
    unaligned = out["final_atom_positions"], batch["all_atom_positions"], batch["all_atom_mask"]
    assert structure_metrics(*unaligned, superpose=False)["drmsd_ca"] > 1
