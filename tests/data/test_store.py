import csv
import shutil
import subprocess
import sys

import numpy as np
import pytest

from openfold.data.readers.fasta import read_fasta
from openfold.data.sources import DataSource, TemplateSource
from openfold.data.store import load_target
from openfold.errors import InputError
from openfold.np.residue_constants import MAP_HHBLITS_AATYPE_TO_OUR_AATYPE
from tests.data.sample_files import (
    OTHER,
    SEQUENCE,
    a3m,
    load_all,
    make_set,
    mutants,
    open_store,
    origin,
    settings,
    write,
)
from tests.support import REPOSITORY, shared_path


def test_copies_share_their_msa_but_not_their_coordinates(tmp_path):
    source = make_set(tmp_path, {"1abc": {"A": SEQUENCE, "B": OTHER, "C": SEQUENCE}})
    shutil.rmtree(source.alignment_dir / "1abc_C")
    chains = open_store(source, settings(multimer=True)).load_entry(0)
    assert [(chain.name, chain.chain_id) for chain in chains] == [(f"1abc_{c}", c) for c in "ABC"]
    assert [origin(chain.structure.positions)[0] for chain in chains] == [[0, 0], [1, 0], [2, 0]]
    assert chains[2].msa is chains[0].msa


def test_a_bad_chain_raises_and_the_others_load(tmp_path, caplog):
    source = make_set(tmp_path, {"1abc": dict.fromkeys("ABC", SEQUENCE)})
    write(source.alignment_dir / "1abc_A/hits.a3m", a3m(OTHER))
    write(source.alignment_dir / "1abc_B/hits.a3m", a3m("A" + SEQUENCE[1:]))
    (source.alignment_dir / "1abc_C/hits.a3m").unlink()
    store = open_store(source)
    with pytest.raises(InputError, match=r"1abc_A/hits\.a3m: its query"):
        store.load(0)
    assert [len(store.load(index).msa) for index in (1, 2)] == [1, 1]
    assert "1abc_B: hits.a3m: its query differs from the chain at 1 position" in caplog.text
    assert "1abc_C: no MSA" in caplog.text


@pytest.mark.parametrize(
    "place", ["sp.1/x.a3m", "SP.1/a3m/x.a3m", "sp.1.a3m", "sp/x.a3m", "copy/x.a3m"]
)
def test_where_a_targets_alignments_may_be(tmp_path, place):
    write(tmp_path / place, a3m(SEQUENCE, *mutants(SEQUENCE, 2)))
    chains = load_target([("sp.1", SEQUENCE), ("copy", SEQUENCE)], tmp_path, None, settings())
    assert [(c.name, c.chain_id, len(c.msa)) for c in chains] == [
        ("sp.1", "A", 3),
        ("copy", "B", 3),
    ]


def test_a_target_without_alignments_is_warned_of(tmp_path, caplog):
    write(tmp_path / "outside/x.a3m", a3m(SEQUENCE, *mutants(SEQUENCE, 2)))
    (tmp_path / "root").mkdir()
    (chain,) = load_target([("../outside", SEQUENCE)], tmp_path / "root", None, settings())
    assert len(chain.msa) == 1
    assert "no alignments in" in caplog.text


def test_a_colabfold_complex_drives_a_target(tmp_path):
    shutil.copy(shared_path("data/formats/colabfold_complex.a3m"), tmp_path / "job.a3m")
    query = (tmp_path / "job.a3m").read_text().splitlines()[2]
    chains = [("b", query[139:]), ("a", query[:139])]
    second, first = load_target(chains, tmp_path, None, settings(multimer=True), "job")
    assert first.pairing_msa.species.tolist() == second.pairing_msa.species.tolist()
    assert (len(first.pairing_msa), len(first.msa), len(second.msa)) == (6, 13, 15)


def test_the_merged_msa_equals_alphafolds():
    """The reference has AlphaFold's rows first, then made-up ones."""
    raw = np.load(shared_path("reference/monomer.npz"))
    chains = [("2q2k_A", str(raw["raw/sequence"]))]
    msa = load_target(chains, shared_path("data/pdb_set/alignments"), None, settings())[0].msa
    tokens = np.array(MAP_HHBLITS_AATYPE_TO_OUR_AATYPE)[raw["raw/msa"]]
    np.testing.assert_array_equal(msa.tokens, tokens[:20])
    np.testing.assert_array_equal(msa.deletions, raw["raw/deletion_matrix"][:20])


def test_real_prediction_targets():
    root, config = shared_path("data/pdb_set"), settings(common__max_msa_rows=12_000)
    for name, best in (("short", "3u8v_A"), ("P61626", "3lhm_A")):
        records = read_fasta(root / f"inference/fasta/{name}.fasta")
        source = TemplateSource(root / "template_mmcif")
        (chain,) = load_target(records, root / "inference/alignments", source, config)
        assert (chain.templates.names[0], len(chain.templates)) == (best, 4)
        assert len(chain.msa) > 1000


@pytest.mark.slow
def test_every_real_chain_loads():
    root = shared_path("data/pdb_set")
    with open(shared_path("data/chains.tsv")) as stream:
        rows = {
            r["chain"]: r for r in csv.DictReader(stream, delimiter="\t") if r["set"] == "train"
        }
    source = DataSource("train", root / "mmcif", root / "alignments", root / "template_mmcif")
    chains = load_all(source, settings(common__max_msa_rows=12_000))
    assert chains.keys() == rows.keys()
    assert chains["4dmd_A"].sequence.startswith("X")
    for name, chain in chains.items():
        assert (chain.sequence, chain.notes) == (rows[name]["sequence"], ())
        assert not any(template.startswith(name[:4]) for template in chain.templates.names)
        if rows[name]["uniprot_hits"] == "0":  # The table also counts the rows for pairing.
            assert len(chain.msa) == int(rows[name]["unique_msa_rows"])


def test_the_readers_load_no_torch():
    code = (
        "import sys, openfold.data.store, openfold.data.parsers; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY).returncode == 0
