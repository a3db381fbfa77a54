"""Features against those that DeepMind's pipeline made of the same chains."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from openfold.data import data_transforms as dt
from openfold.data.collate import collate
from openfold.data.expand import expand
from openfold.data.featurize import Sample, featurize
from openfold.data.multimer.alignment import build_alignment
from openfold.data.records import GAP, ChainData, ChainStructure, Msa, Templates, decode_tokens
from openfold.data.transforms import msa
from openfold.data.transforms.passes import draw_pass, pack_passes
from openfold.np import residue_constants as rc
from tests.data.made_up_chains import made_up_chain
from tests.support import micro_config, shared_path

FROM_HHBLITS = np.array(rc.MAP_HHBLITS_AATYPE_TO_OUR_AATYPE, dtype=np.uint8)
SIZES = {
    "data.common.max_msa_rows": 1000,
    "data.eval.max_msa_clusters": 16,
    "data.eval.max_extra_msa": 64,
    "data.eval.max_templates": 4,
}


def read(name):
    with np.load(shared_path(f"reference/{name}.npz")) as file:
        return tuple(
            {key[len(part) :]: file[key] for key in file if key.startswith(part)}
            for part in ("raw/", "in/")
        )


def monomer_chains(raw):
    sequence = str(raw["sequence"])
    alignment = Msa(FROM_HHBLITS[raw["msa"]], raw["deletion_matrix"].astype(np.uint8))
    templates = Templates(
        FROM_HHBLITS[raw["template_aatype"].argmax(-1)],
        raw["template_all_atom_positions"],
        raw["template_all_atom_masks"] > 0,
        raw["template_sum_probs"][:, 0],
        ("first", "second"),
    )
    atoms = raw["all_atom_positions"], raw["all_atom_mask"] > 0
    structure = ChainStructure("A", sequence, *atoms, np.zeros(len(sequence), "f4"))
    resolution = float(raw["resolution"])
    return [ChainData("2q2k_A", "A", sequence, alignment, None, templates, structure, resolution)]


def multimer_chains(raw):
    """Takes the merged features apart; each paired row gets a species of its own."""
    chains = []
    paired = raw["bert_mask"].all(axis=1)
    for asym_id in np.unique(raw["asym_id"]):
        columns = raw["asym_id"] == asym_id
        whole = Msa(*(raw[key][:, columns].astype(np.uint8) for key in ("msa", "deletion_matrix")))
        top = whole.select(paired)
        species = np.arange(len(top), dtype=np.uint64) * (top.tokens != GAP).any(axis=1)
        used = raw["template_all_atom_mask"][:, columns].any(axis=(1, 2))
        aatype, positions, mask = (
            raw[f"template_{key}"][used][:, columns]
            for key in ("aatype", "all_atom_positions", "all_atom_mask")
        )
        names = ("hit",) * used.sum()
        chain = ChainData(
            name=f"chain{asym_id}",
            chain_id="A",
            sequence=decode_tokens(raw["aatype"][columns]),
            msa=whole.select(raw["bert_mask"][:, columns].all(axis=1)),
            pairing_msa=Msa(top.tokens, top.deletions, species),
            templates=Templates(
                aatype.astype(np.uint8), positions, mask > 0, np.ones(len(names)), names
            ),
        )
        chains.append(replace(chain, structure=made_up_chain(columns.sum()).structure))
    return chains


def find_rows(alignment, tokens, deletion_values, taken):
    values = np.arctan(alignment.deletions / 3) * 2 / np.pi
    rows = []
    for row, value in zip(tokens, deletion_values, strict=True):
        same = (alignment.tokens == row).all(axis=1) & np.isclose(values, value).all(axis=1)
        rows.append(next(n for n in np.flatnonzero(same) if n not in taken + rows))
    return rows


def replayed_batch(chains, config, stored, monkeypatch):
    """Our features, given the rows and the masked tokens that DeepMind's code drew."""
    alignment = build_alignment(chains, config)
    passes = []
    for index, features in enumerate(stored["msa_feat"]):
        real = stored["extra_msa_mask"][index].any(axis=1)
        if "extra_msa_feat" in stored:
            extra_values = stored["extra_msa_feat"][index, real, :, 24]
        else:
            extra_values = stored["extra_deletion_value"][index, real]
        order = find_rows(alignment, stored["true_msa"][index], features[..., 24], [])
        order += find_rows(alignment, stored["extra_msa"][index, real], extra_values, order)
        assert len(order) == len(alignment.tokens)
        masked = features[..., :23].argmax(-1).astype(np.uint8)
        with monkeypatch.context() as patch:
            patch.setattr(msa, "shuffle_after_query", lambda *_, order=order: np.array(order))
            patch.setattr(msa, "corrupt", lambda *_, masked=masked: masked)
            passes.append(draw_pass(alignment, config, "eval", np.random.default_rng(0)))
    packed = pack_passes(alignment, passes, np.arange(alignment.tokens.shape[1]))
    arrays = featurize(chains, config, "eval", seed=0).arrays | packed
    return {k: v[0].numpy() for k, v in expand(collate([Sample("x", arrays)]), config).items()}


def assert_match(ours, theirs, name):
    """Ours have only as many templates and extra rows as are real; the rest is zero there."""
    rows = len(ours) if ours.ndim else None
    if rows is not None:
        assert not theirs[rows:].any(), name
        theirs = theirs[:rows]
    np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=name)


def assert_labels(ours, stored):
    for name in [
        "atom14_atom_exists",
        "atom37_atom_exists",
        "residx_atom14_to_atom37",
        "residx_atom37_to_atom14",
        "atom14_gt_exists",
        "atom14_gt_positions",
        "atom14_alt_gt_exists",
        "atom14_alt_gt_positions",
        "atom14_atom_is_ambiguous",
        "rigidgroups_gt_exists",
        "rigidgroups_group_exists",
        "rigidgroups_group_is_ambiguous",
        "chi_mask",
        "pseudo_beta",
        "pseudo_beta_mask",
    ]:
        assert_match(ours[name], stored[name][0], name)
    assert_match(ours["backbone_rigid_mask"], stored["backbone_affine_mask"][0], "backbone mask")
    exists = stored["rigidgroups_gt_exists"][0] > 0
    for name in ("rigidgroups_gt_frames", "rigidgroups_alt_gt_frames"):
        frames = ours[name][exists]
        flat = np.concatenate([frames[:, :3, :3].reshape(-1, 9), frames[:, :3, 3]], axis=1)
        np.testing.assert_allclose(flat, stored[name][0][exists], atol=1e-4)
    chi = stored["chi_angles"][0]
    difference = ours["chi_angles_sin_cos"] - np.stack([np.sin(chi), np.cos(chi)], axis=-1)
    assert np.abs(difference[stored["chi_mask"][0] > 0]).max() < 1e-3


def test_monomer_features_and_labels(monkeypatch):
    raw, stored = read("monomer")
    ours = replayed_batch(monomer_chains(raw), micro_config(overrides=SIZES), stored, monkeypatch)
    stored["template_all_atom_mask"] = stored["template_all_atom_masks"]
    for name in [
        "aatype",
        "residue_index",
        "seq_length",
        "seq_mask",
        "target_feat",
        "template_aatype",
        "template_mask",
        "template_all_atom_positions",
        "template_all_atom_mask",
        "all_atom_positions",
        "all_atom_mask",
        "resolution",
    ]:
        assert_match(ours[name], stored[name][0], name)
    for name in [
        "msa_feat",
        "msa_mask",
        "true_msa",
        "extra_msa",
        "extra_msa_mask",
        "extra_has_deletion",
        "extra_deletion_value",
    ]:
        for index in range(2):
            assert_match(ours[name][..., index], stored[name][index], name)
    assert_labels(ours, stored)


def test_multimer_features(monkeypatch):
    raw, stored = read("multimer")
    config = micro_config(multimer=True, overrides=SIZES)
    ours = replayed_batch(multimer_chains(raw), config, stored, monkeypatch)
    for name in [
        "aatype",
        "residue_index",
        "asym_id",
        "entity_id",
        "sym_id",
        "seq_mask",
        "target_feat",
        "template_aatype",
        "template_all_atom_positions",
        "template_all_atom_mask",
    ]:
        np.testing.assert_array_equal(ours[name], stored[name][0], err_msg=name)
    stored["extra_has_deletion"] = stored["extra_msa_feat"][..., 23]
    stored["extra_deletion_value"] = stored["extra_msa_feat"][..., 24]
    for name in [
        "msa_feat",
        "msa_mask",
        "true_msa",
        "extra_msa",
        "extra_msa_mask",
        "extra_has_deletion",
        "extra_deletion_value",
    ]:
        for index in range(2):
            real = len(ours[name])
            assert_match(ours[name][..., index], stored[name][index, :real], name)
    assert len(ours["extra_msa"]) == stored["extra_msa_mask"][0].any(axis=1).sum()


def test_multimer_alignment_layout():
    raw, _ = read("multimer")
    alignment = build_alignment(multimer_chains(raw), micro_config(multimer=True, overrides=SIZES))
    real = raw["msa_mask"].any(axis=1)
    np.testing.assert_array_equal(alignment.tokens, raw["msa"][real])
    np.testing.assert_array_equal(alignment.deletions, raw["deletion_matrix"][real])
    np.testing.assert_array_equal(alignment.aligned(np.arange(real.sum())), raw["bert_mask"][real])


@pytest.fixture
def upstream_protein():
    raw, stored = read("monomer")
    del raw["sequence"]
    raw["template_all_atom_mask"] = raw.pop("template_all_atom_masks")
    protein = {name: torch.from_numpy(value) for name, value in raw.items()}
    for transform in (
        dt.cast_to_64bit_ints,
        dt.correct_msa_restypes,
        dt.squeeze_features,
        dt.randomly_replace_msa_with_unknown(0.0),
        dt.make_seq_mask,
        dt.make_msa_mask,
        dt.make_hhblits_profile,
        dt.fix_templates_aatype,
        dt.make_template_mask,
    ):
        protein = transform(protein)
    return protein, stored


def test_upstream_label_transforms(upstream_protein):
    protein, stored = upstream_protein
    for transform in (
        dt.make_pseudo_beta("template_"),
        dt.atom37_to_torsion_angles("template_"),
        dt.make_atom14_masks,
        dt.make_atom14_positions,
        dt.atom37_to_frames,
        dt.atom37_to_torsion_angles(""),
        dt.make_pseudo_beta(""),
        dt.get_backbone_frames,
        dt.get_chi_angles,
    ):
        protein = transform(protein)
    ours = {name: value.numpy() for name, value in protein.items()}
    assert_labels(ours, stored)
    for name in (
        "aatype",
        "seq_length",
        "template_aatype",
        "template_pseudo_beta",
        "template_mask",
    ):
        assert_match(ours[name], stored[name][0], name)
    assert ours["template_torsion_angles_sin_cos"].shape == (2, 70, 7, 2)


def test_upstream_cluster_transforms(upstream_protein):
    protein, stored = upstream_protein
    first = {name: torch.from_numpy(value[0]) for name, value in stored.items() if value.ndim > 1}

    def deletions(value):
        return (3 * torch.tan(value * torch.pi / 2)).round()

    protein |= {
        "msa": first["msa_feat"][..., :23].argmax(-1),
        "deletion_matrix": deletions(first["msa_feat"][..., 24]),
        "extra_deletion_matrix": deletions(first["extra_deletion_value"]),
        **{name: first[name] for name in ("msa_mask", "extra_msa", "extra_msa_mask")},
    }
    for transform in (dt.nearest_neighbor_clusters(), dt.summarize_clusters(), dt.make_msa_feat()):
        protein = transform(protein)
    for name in ("msa_feat", "target_feat", "extra_has_deletion", "extra_deletion_value"):
        assert_match(protein[name].numpy(), stored[name][0], name)
