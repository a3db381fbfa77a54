"""MSA pairing, by its rules and against DeepMind's code."""

import logging
from functools import partialmethod
from itertools import islice

import numpy as np
import pytest

from openfold.config import model_config
from openfold.data.featurize import alignment_tokens
from openfold.data.loading.loaders import ChainSet, train_loader
from openfold.data.multimer.alignment import build_alignment
from openfold.data.multimer.pairing import pair_rows
from openfold.data.records import Msa, decode_tokens, encode_aligned
from openfold.data.sources import DataSource
from openfold.data.store import load_target
from openfold.files import read_text
from tests.support import micro_config, require_module, shared_path

MULTIMER = model_config("model_1_multimer_v3")


def hits(*rows):
    tokens = np.stack([encode_aligned(row) for row, _ in rows])
    return Msa(tokens, np.zeros_like(tokens), np.array([code for _, code in rows], np.uint64))


def test_rows_pair_by_species_and_rank_of_identity():
    first = hits(("AAAA", 0), ("ACCC", 7), ("AAAC", 7), ("AACC", 7), ("AAAD", 8), ("AAAE", 0))
    second = hits(("GG", 0), ("GW", 9), ("GH", 7), ("HH", 7), ("GY", 0))
    third = hits(("KK", 0), ("KR", 9))
    assert pair_rows([first, second, third], [1, 1, 1]).tolist() == [
        [0, 0, 0],
        [-1, 1, 1],
        [2, 2, -1],
        [3, 3, -1],
    ]
    # Two copies of the first entity are two chains that share species 8.
    assert pair_rows([first, second], [2, 1]).tolist() == [[0, 0], [2, 2], [3, 3], [4, -1]]


@pytest.mark.parametrize(("paralogues", "paired"), [(600, 2), (601, 1)])
def test_a_species_with_too_many_paralogues_is_left_out(paralogues, paired):
    crowded = hits(("AA", 0), *[("AC", 5)] * paralogues)
    assert len(pair_rows([crowded, hits(("GG", 0), ("GH", 5))], [1, 1])) == paired


def test_colabfolds_paired_rows_stay_together(tmp_path):
    rows = ["AAAACCC", "WWWACCH", "AAADHHH", "AAAA---", "AAEE---", "----CCC", "----CKK"]
    names = ["101\t102", "u1\tv1", "u2\tv2", "101", "u3", "102", "v3"]
    records = "".join(f">{name}\n{row}\n" for name, row in zip(names, rows, strict=True))
    (tmp_path / "target.a3m").write_text("#4,3\t1,1\n" + records)
    chains = load_target([("a", "AAAA"), ("b", "CCC")], tmp_path, None, MULTIMER, "target")
    merged = [decode_tokens(row) for row in alignment_tokens(chains, MULTIMER)]
    assert merged == ["AAAACCC", "WWWACCH", "AAADHHH", "AAEE---", "----CKK"]


def pdb_entry(tmp_path, entry, config, prefix=""):
    root = shared_path("data/pdb_set")
    (tmp_path / "keep.txt").write_text(entry)
    folders = root / f"{prefix}mmcif", root / f"{prefix}alignments"
    return ChainSet(DataSource("train", *folders, filter_path=tmp_path / "keep.txt"), config)


def test_partners_without_a_common_species_train_with_one_warning(tmp_path, caplog):
    config = micro_config(True, overrides={"data.data_module.data_loaders.num_workers": 0})
    loader = train_loader(pdb_entry(tmp_path, "3l4q", config, "val_"), None, config, seed=0)
    with caplog.at_level(logging.WARNING):
        assert [batch.names for batch in islice(loader, 3)] == [("3l4q",)] * 3
    assert caplog.text.count("3l4q: no MSA rows could be paired") == 1


def deepminds_features(chain):
    parsers = require_module("alphafold.data.parsers")
    pipeline = require_module("alphafold.data.pipeline")
    (path,) = shared_path(f"data/pdb_set/alignments/{chain.name}").glob("uniprot_hits.sto*")
    made = pipeline.make_msa_features([parsers.parse_stockholm(read_text(path))])
    names = ("msa", "deletion_matrix_int", "msa_species_identifiers")
    return {f"{name}_all_seq": made[name] for name in names}


@pytest.mark.slow
def test_haemoglobin_pairs_as_in_deepminds_code(tmp_path, monkeypatch):
    theirs = require_module("alphafold.data.msa_pairing")
    chains = pdb_entry(tmp_path, "2hhb", MULTIMER).load(0)
    assert [chain.chain_id for chain in chains] == list("ABCD")
    features = [deepminds_features(chain) for chain in chains]

    # As it is, their code picks among equally close rows of a species by NumPy's unstable sort,
    # which differs between processors. Up to that choice, the pairs are the same.
    def up_to_ties(pair):
        tokens = [chain["msa_all_seq"] for chain in features]
        species = [chain["msa_species_identifiers_all_seq"] for chain in features]
        return [
            (species[n][row], (tokens[n][row] == tokens[n][0]).sum()) if row >= 0 else (b"", 0)
            for n, row in enumerate(pair[:2])
        ]

    our_rows = pair_rows([chain.pairing_msa for chain in chains[:2]], [2, 2])
    their_rows = theirs.reorder_paired_rows(theirs.pair_sequences(features))
    assert len(their_rows) > 500
    assert sorted(map(up_to_ties, our_rows)) == sorted(map(up_to_ties, their_rows))

    # With the first of equals winning, as here, the rows are identical and in the same ranking.
    frame = theirs.pd.DataFrame
    monkeypatch.setattr(frame, "sort_values", partialmethod(frame.sort_values, kind="stable"))
    their_rows = theirs.reorder_paired_rows(theirs.pair_sequences(features))
    np.testing.assert_array_equal(abs(our_rows).prod(axis=1), abs(their_rows[:, :2]).prod(axis=1))
    paired = theirs.create_paired_features(features)
    tokens, deletions = (
        np.concatenate([chain[f"{name}_all_seq"] for chain in paired], axis=1)
        for name in ("msa", "deletion_matrix_int")
    )
    tokens = np.array(theirs.residue_constants.MAP_HHBLITS_AATYPE_TO_OUR_AATYPE)[tokens]
    alignment = build_alignment(chains, MULTIMER)
    on_top = alignment.aligned(np.arange(len(alignment.tokens))).all(axis=1)
    ours = np.hstack([alignment.tokens, alignment.deletions])[on_top]
    assert sorted(ours.tolist()) == sorted(np.hstack([tokens, deletions]).tolist())
