"""Real, awkward files against the facts that other programs read from them."""

import csv
import json

import numpy as np
import pytest

from openfold.data import mmcif_parsing, parsers
from openfold.data.readers.a3m import read_a3m
from openfold.data.readers.hits import read_hmmsearch
from openfold.data.readers.structure import read_structure
from openfold.files import read_text
from tests.support import require_module, shared_path

FORMATS = shared_path("data/formats")
EXPECTED = json.loads((FORMATS / "expected.json").read_text())


def named(*parts):
    return [name for name in EXPECTED if any(part in name for part in parts)]


@pytest.mark.parametrize("name", named(".cif"))
def test_structures(name):
    facts, structure = EXPECTED[name], read_structure(FORMATS / name)
    assert structure.resolution == (facts["resolution"] or 0)
    assert str(structure.release_date) == str(facts["release_date"])
    assert list(structure.methods) == facts["method"]
    assert structure.chains.keys() == facts["protein_chains"].keys()
    for chain_id, wanted in facts["protein_chains"].items():
        chain = structure.chains[chain_id]
        assert chain.sequence == (wanted["sequence"] or wanted["observed_sequence"])
        assert chain.mask[:, 1].sum() == wanted["residues_with_ca"]
        assert chain.label_id == wanted.get("label_asym_id", chain.label_id)
        assert not chain.positions[~chain.mask].any()


@pytest.mark.parametrize("name", named(".a3m"))
def test_a3m(name):
    facts = EXPECTED[name]
    for a3m, wanted in zip(read_a3m(FORMATS / name), facts.get("alignments", [facts]), strict=True):
        assert a3m.rows.letters.shape == (wanted["rows"], wanted["width"])
        assert a3m.rows.query == wanted["query"]
        assert len(np.unique(a3m.rows.letters, axis=0)) == wanted["unique_rows"]
        assert a3m.rows.deletions(np.int32).sum() == wanted["deletions"]
        header = "#" + "\t".join(",".join(map(str, x)) for x in (a3m.chain_lengths, a3m.copies))
        assert header == wanted.get("header", "#\t")


def test_jackhmmer():
    facts = EXPECTED["jackhmmer_interleaved.sto"]
    msa = parsers.parse_stockholm(read_text(FORMATS / "jackhmmer_interleaved.sto"))
    assert (len(msa), msa.sequences[0], msa.descriptions[0]) == (43, facts["query"], "query")
    assert np.sum(msa.deletion_matrix) == facts["deletions"]


@pytest.mark.parametrize("name", named("hmmsearch"))
def test_hmmsearch(name):
    facts, hits = EXPECTED[name], read_hmmsearch(FORMATS / name)
    assert (len(hits), hits[0].query_length) == (facts["rows"], facts["width"])
    assert facts["first_name"].startswith(f"{hits[0].name}/{hits[0].template_start + 1}-")
    assert sum(hit.query.rstrip("-").count("-") for hit in hits) == facts["deletions"]


@pytest.mark.parametrize("name", named(".hhr"))
def test_hhr(name):
    hits = parsers.parse_hhr(read_text(FORMATS / name))
    assert len(hits) == EXPECTED[name]["hits"]
    for hit, wanted in zip(hits, EXPECTED[name]["first_hits"], strict=False):
        assert (hit.name.split()[0], hit.aligned_cols, hit.sum_probs) == tuple(wanted.values())


def test_coordinates_equal_alphafolds():
    reference = np.load(shared_path("reference/monomer.npz"))
    text = read_text(shared_path("data/pdb_set/mmcif/2q2k.cif"))
    entry = mmcif_parsing.parse(file_id="2q2k", mmcif_string=text).mmcif_object
    positions, mask = mmcif_parsing.get_atom_coords(entry, "A")
    assert entry.chain_to_seqres["A"] == reference["raw/sequence"]
    assert entry.header["resolution"] == pytest.approx(reference["raw/resolution"])
    np.testing.assert_array_equal(mask, reference["raw/all_atom_mask"])
    np.testing.assert_array_equal(positions, reference["raw/all_atom_positions"])


def test_legacy_pdb_files():
    with open(shared_path("data/chains.tsv")) as stream:
        rows = {row["chain"]: row for row in csv.DictReader(stream, delimiter="\t")}
    paths = list(shared_path("data/pdb_format_set/structures").iterdir())
    assert len(paths) == 62
    for path in paths:
        (chain,) = read_structure(path).chains.values()
        assert chain.sequence == rows[path.name.partition(".")[0]]["sequence"], path


@pytest.mark.parametrize(
    ("function", "path"),
    [
        ("parse_a3m", "pdb_set/alignments/1ubq_A/bfd_uniclust_hits.a3m"),
        ("parse_fasta", "formats/colabfold_monomer.a3m"),
        ("parse_stockholm", "formats/jackhmmer_interleaved.sto"),
        ("parse_hhr", "formats/hhsearch_pdb70_1stm.hhr"),
        ("parse_hhr", "formats/hhpred_server_4p79.hhr"),
    ],
)
def test_parsers_return_what_deepminds_do(function, path):
    deepmind = require_module("alphafold.data.parsers")
    text = read_text(shared_path(f"data/{path}")).removeprefix("#64\t1\n")
    ours, theirs = (getattr(module, function)(text) for module in (parsers, deepmind))
    if function == "parse_fasta":
        assert ours == theirs
    elif function == "parse_hhr":
        assert list(map(vars, ours)) == [vars(h) | {"name": h.name.rstrip()} for h in theirs]
    else:
        assert (ours.sequences, ours.descriptions) == (theirs.sequences, theirs.descriptions)
        np.testing.assert_array_equal(ours.deletion_matrix, theirs.deletion_matrix)
