"""Samples, their batches and their expansion."""

import json
import logging
import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from openfold.config import model_config
from openfold.data.collate import CompactBatch, collate
from openfold.data.expand import expand
from openfold.data.featurize import alignment_tokens, featurize
from openfold.data.records import GAP, Msa
from openfold.errors import InputError
from openfold.features import RES, SCHEMA, crop, validate
from tests.data.made_up_chains import batch_of, made_up_chain
from tests.support import micro_config

both_variants = pytest.mark.parametrize("multimer", [False, True], ids=["monomer", "multimer"])
NO_CROP = {"data.train.crop": False}


def uneven_samples(config):
    sizes = [(30, 40, 3), (9, 1, 0), (17, 5, 1)]
    targets = [[made_up_chain(*size, seed=n, name=f"c{n}")] for n, size in enumerate(sizes)]
    if config.globals.is_multimer:
        targets[2] += [made_up_chain(6, 3, seed=5), targets[2][0]]
    return [featurize(chains, config, "eval", seed=0) for chains in targets]


@both_variants
def test_a_sample_is_the_same_alone_and_in_a_batch(multimer):
    config = micro_config(multimer)
    samples = uneven_samples(config)
    together = expand(collate(samples), config)
    validate(together)
    assert together.keys() <= SCHEMA.keys()
    for row, sample in enumerate(samples):
        for name, alone in expand(collate([sample]), config).items():
            padded = together[name][row]
            assert torch.equal(padded[tuple(map(slice, alone.shape[1:]))], alone[0]), name
            if name.endswith(("mask", "gt_exists", "atom_exists", "_feat")):
                assert padded.count_nonzero() == alone.count_nonzero(), name


@both_variants
def test_a_bare_sequence_gets_a_masked_template_and_extra_row(multimer):
    config = micro_config(multimer)
    batch = batch_of([replace(made_up_chain(7, depth=1), structure=None)], config, "predict")
    validate(batch)
    slots = config.data.predict.max_templates if multimer else 1
    assert batch["template_mask"].tolist() == [[0.0] * slots]
    assert batch["extra_msa_mask"].shape[1] == batch["msa_mask"].shape[1] == 1
    assert not batch["extra_msa_mask"].any()
    assert not batch.keys() & {
        "all_atom_mask",
        "true_msa",
    }  # with labels, recycling never stops early


@both_variants
def test_a_cropped_sample_is_a_cut_of_the_whole_one(multimer):
    """In particular, rows are clustered on all columns, not only on those of the crop."""
    chains = [made_up_chain(60, depth=50, templates=2)]
    if multimer:
        chains.append(made_up_chain(35, depth=20, templates=1, seed=1))
    for seed in range(4):
        cropped = batch_of(chains, micro_config(multimer), seed=seed)
        whole = batch_of(chains, micro_config(multimer, overrides=NO_CROP), seed=seed)
        keep = cropped["residue_index"][0] + 60 * cropped["chain_index"][0]
        assert cropped.pop("seq_length") == len(keep) == 24
        expected = crop({name: value[0] for name, value in whole.items()}, RES, keep)
        for name, value in cropped.items():
            torch.testing.assert_close(value[0], expected[name], msg=name)


def test_passes_differ_and_do_not_depend_on_how_many_follow():
    chains, config = [made_up_chain(depth=80)], micro_config()
    one, three = (batch_of(chains, config, passes=n)["msa_feat"] for n in (1, 3))
    assert torch.equal(one[..., 0], three[..., 0])
    assert not torch.equal(three[..., 0], three[..., 1])
    assert not torch.equal(one, batch_of(chains, config, seed=1, passes=1)["msa_feat"])
    fixed = micro_config(overrides={"data.common.resample_msa_in_recycling": False})
    same = batch_of(chains, fixed, passes=2)["msa_feat"]
    assert torch.equal(same[..., 0], same[..., 1])


def test_the_query_leads_and_only_chosen_sites_are_changed():
    chain = made_up_chain(200, depth=40)
    batch = batch_of([chain], micro_config(), "eval", passes=4)
    assert (batch["true_msa"][0, 0] == torch.from_numpy(chain.aatype)[:, None]).all()
    changed = batch["msa_feat"][:, :, :, :23].argmax(3) != batch["true_msa"]
    assert batch["bert_mask"][changed].all()
    assert batch["bert_mask"].mean() == pytest.approx(0.15, abs=0.02)
    assert changed.sum() / batch["bert_mask"].sum() == pytest.approx(0.85, abs=0.05)


def test_settings_shape_the_sample():
    chains = [made_up_chain(depth=200, templates=3)]

    def sizes(mode="eval", **changes):
        config = micro_config(
            overrides={f"data.{k.replace('__', '.')}": v for k, v in changes.items()}
        )
        arrays = featurize(chains, config, mode, seed=0).arrays
        names = ("centre_rows", "extra_rows", "member_rows", "template_mask")
        return [len(arrays.get(name, ())) for name in names]

    assert sizes() == [6, 8, 194, 2]
    assert sizes(common__reduce_msa_clusters_by_max_templates=True) == [4, 8, 196, 2]
    assert sizes(common__use_templates=False) == [6, 8, 194, 0]
    assert sizes(eval__max_template_hits=1) == [6, 8, 194, 1]
    assert sizes("train")[2] < 140
    assert sizes("train", train__block_delete_msa=False)[2] == 194


def test_a_complex_keeps_its_order_and_each_copy_its_coordinates():
    first, other = made_up_chain(5), made_up_chain(4, seed=1)
    moved = replace(first.structure, positions=first.structure.positions + 30)
    batch = batch_of([first, other, replace(first, structure=moved)], micro_config(True))
    assert batch["asym_id"][0].tolist() == [1] * 5 + [2] * 4 + [3] * 5
    assert batch["entity_id"][0].tolist() == [1] * 5 + [2] * 4 + [1] * 5
    assert batch["sym_id"][0].tolist() == [1] * 9 + [2] * 5
    assert batch["residue_index"][0].tolist() == [*range(5), *range(4), *range(5)]
    for name in ("all_atom_positions", "gt_all_atom_positions"):
        torch.testing.assert_close(batch[name][0, 9:], batch[name][0, :5] + 30)
    assert torch.equal(batch["true_msa"][0, :, 9:], batch["true_msa"][0, :, :5])


@pytest.mark.parametrize(("share", "least", "most"), [(0.0, 0, 3), (0.5, 12, 30), (1.0, 40, 40)])
def test_the_share_of_spatial_crops(share, least, most):
    # The chains touch only at their first residues, which every spatial crop holds both of.
    chains = []
    for side in (1, -1):
        chain = made_up_chain(100, depth=1, seed=side + 1)
        chain.structure.positions[:] = (side * 3.8 * np.arange(1, 101))[:, None, None] * [1, 0, 0]
        chains.append(chain)
    config = micro_config(True, overrides={"data.train.spatial_crop_prob": share})
    indexes = [featurize(chains, config, "train", n, 1).arrays["residue_index"] for n in range(40)]
    assert least <= sum((index == 0).sum() == 2 for index in indexes) <= most


def test_off_diagonal_gaps_are_never_predicted(caplog):
    chains = [made_up_chain(30, depth=4), made_up_chain(40, depth=4, seed=1)]
    config = micro_config(True, overrides={"data.predict.masked_msa_replace_fraction": 1.0})
    with caplog.at_level(logging.WARNING):
        batch = batch_of(chains, config, "predict", passes=1, name="target")
    assert "target: no MSA rows could be paired" in caplog.text
    blank_left = (batch["true_msa"][0, :, :30, 0] == GAP).all(dim=1)
    expected = torch.where(blank_left, 40, 30)
    expected[0] = 70
    assert torch.equal(batch["bert_mask"][0, ..., 0].sum(dim=1).long(), expected)


def test_a_monomer_model_gets_chains_with_a_gap_and_apart():
    first, other = made_up_chain(5, depth=3, templates=2), made_up_chain(4, 2, 1, seed=2)
    config = micro_config(overrides={"data.predict.max_templates": 4})
    batch = batch_of([first, other, first], config, "predict", chain_gap=100)
    assert batch["residue_index"][0].tolist() == [*range(5), *range(105, 109), *range(209, 214)]
    assert batch["chain_index"][0].tolist() == [0] * 5 + [1] * 4 + [2] * 5
    assert "asym_id" not in batch

    def chains_in(rows):
        return [batch["chain_index"][0][row].unique().tolist() for row in rows]

    assert chains_in(batch["template_all_atom_mask"][0].any(-1).bool()) == [[0], [1], [2], [0]]
    tokens = torch.from_numpy(alignment_tokens([first, other, first], config))
    assert chains_in(tokens != GAP) == [[0, 1, 2], [0], [0], [1], [2], [2]]


def test_the_rows_of_a_complex_are_bounded():
    def pairable(seed):
        chain = made_up_chain(12, depth=40, seed=seed)
        hits = made_up_chain(12, depth=30, seed=seed + 100).msa
        return replace(
            chain, pairing_msa=Msa(hits.tokens, hits.deletions, np.arange(30, dtype="u8"))
        )

    chains = [pairable(seed) for seed in range(8)]
    config = micro_config(True, overrides={"data.common.max_msa_rows_per_chain": 20})
    assert len(alignment_tokens(chains[:2], config)) == 10 + 2 * 10
    assert len(alignment_tokens(chains[:1], config)) == 20
    assert len(alignment_tokens(chains, config)) <= config.data.common.max_msa_rows
    assert not featurize(chains, config, "train", seed=0).notices


@pytest.mark.slow
@both_variants
def test_expansion_never_reads_a_value(multimer):
    """Fake tensors have no values, so anything that would wait for a GPU raises."""
    config = micro_config(multimer)
    compact = collate(uneven_samples(config))
    real = expand(compact, config)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        tensors = {name: mode.from_tensor(value) for name, value in compact.tensors.items()}
        fake = expand(replace(compact, tensors=tensors), config)
    assert {k: v.shape for k, v in fake.items()} == {k: v.shape for k, v in real.items()}


def test_features_stay_exact_under_autocast():
    config = micro_config()
    compact = collate(uneven_samples(config))
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = expand(compact, config)
    torch.testing.assert_close(under_autocast, expand(compact, config), rtol=0, atol=0)


def test_a_full_size_sample_is_small():
    config = model_config("initial_training")
    config.data.train.subsample_templates = config.data.train.block_delete_msa = False
    sample = featurize([made_up_chain(200, 3000, templates=4)], config, "train", seed=0)
    assert len(pickle.dumps(collate([sample]))) < 2.5e6


def test_a_batch_survives_a_file_and_a_pipe(tmp_path):
    compact = replace(collate(uneven_samples(micro_config(True))), step=7)
    compact.save(tmp_path / "batch.safetensors")
    for copy in (
        CompactBatch.load(tmp_path / "batch.safetensors"),
        pickle.loads(pickle.dumps(compact)),
    ):
        assert (copy.names, copy.step, copy.weights.tolist()) == (compact.names, 7, [1, 1, 1])
        torch.testing.assert_close(copy.tensors, compact.tensors, rtol=0, atol=0)


def test_other_files_are_refused_as_batches(tmp_path):
    header = {"openfold_batch": json.dumps({"format": 2})}
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "newer", header)
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "weights")
    (tmp_path / "text").write_text("not a batch")
    with pytest.raises(InputError, match="newer: saved by a newer"):
        CompactBatch.load(tmp_path / "newer")
    for name in ("weights", "text", "absent"):
        with pytest.raises(InputError, match=f"{name}: not a saved batch"):
            CompactBatch.load(tmp_path / name)
