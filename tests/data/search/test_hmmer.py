import gzip
import re

import pyhmmer
import pytest
from openfold.data.parsers import parse_stockholm

from openfold.data.readers.hits import read_hmmsearch
from openfold.data.search import database as blocks
from openfold.data.search import hmmer
from openfold.data.search.pipeline import SearchOptions, align_chains
from openfold.data.search.rows import Row, read_a3m, row_from_pairwise, write_stockholm
from openfold.errors import InputError
from openfold.resources import EXAMPLE_DIR


def jackhmmer(sequence, database, limit=1000, cpus=1):
    return hmmer.search([hmmer.sequence_profile(sequence)], database, hmmer.JACKHMMER, limit, cpus)[
        0
    ]


@pytest.mark.parametrize(("block_bytes", "cpus"), [(1 << 20, 1), (3000, 2)])
def test_a_streamed_search_equals_jackhmmer_on_the_whole_database(
    database, monkeypatch, block_bytes, cpus
):
    query = next(read_a3m(EXAMPLE_DIR / "fasta/2gtl_D.fasta")).aligned
    (targets,) = blocks.protein_blocks(database)
    digital = pyhmmer.easel.TextSequence(name="query", sequence=query).digitize(blocks.AMINO)
    (result,) = pyhmmer.hmmer.jackhmmer(
        digital, targets, max_iterations=1, cpus=1, incE=1e-4, E=1e-4, F1=5e-4, F2=5e-5, F3=5e-7
    )
    msa = result.msa.textize()
    columns = [index for index, letter in enumerate(msa.alignment[0]) if letter.isalpha()]
    expected = {
        name: "".join(row[column] for column in columns)
        for name, row in list(zip(msa.names, msa.alignment, strict=True))[1:]
    }
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    rows = jackhmmer(query, database, cpus=cpus)
    assert 10 < len(rows) < len(targets) / 2
    assert {row.name: re.sub("[a-z]", "", row.aligned) for row in rows} == expected


def test_a_cap_keeps_the_best_rows_and_bounds_memory(database, haemoglobin, monkeypatch):
    query = haemoglobin[0][1]
    everything = jackhmmer(query, database)
    held, add = [], hmmer._BestHits.add

    def watched_add(self, *arguments):
        add(self, *arguments)
        held.append(len(self.candidates))

    monkeypatch.setattr(hmmer._BestHits, "add", watched_add)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 3000)
    assert {row.name for row in jackhmmer(query, database, limit=10)} == {
        row.name for row in everything[:10]
    }
    assert len(everything) > 50
    assert len(held) > 5
    assert max(held) == 10


@pytest.mark.parametrize(
    "record",
    [
        ">1bna_A mol:na length:6  DNA\nACG0TT\n",
        ">1bna_A mol:na length:6  DNA\nACGGTT\n",
        ">digits\nMKV0L\n",
        ">empty\n",
        f">huge\n{'A' * 100_001}\n",
    ],
    ids=["nucleic with 0", "nucleic", "digit", "empty", "too long"],
)
def test_records_that_hmmsearch_cannot_take_are_left_out(tmp_path, haemoglobin, record):
    (_, alpha), (_, beta) = haemoglobin
    seqres = tmp_path / "pdb_seqres.txt"
    seqres.write_text(
        f">2hhb_B mol:protein length:146  β\n{beta}\n{record}"
        f">2hhb_A mol:protein length:141\n{alpha}\n"
    )
    align_chains([("a", alpha)], tmp_path, SearchOptions(pdb_seqres_database_path=seqres, cpus=1))
    hits = read_hmmsearch(tmp_path / "a/hmm_output.sto")
    assert [hit.name for hit in hits] == ["2hhb_A", "2hhb_B"]
    assert (hits[0].template, hits[0].query_length) == (alpha, len(alpha))


def test_a_database_may_be_gzipped_with_windows_line_ends(database, haemoglobin, tmp_path):
    variant = tmp_path / "database"
    text = b"\xef\xbb\xbf" + database.read_bytes().replace(b"\n", b"\r\n")
    variant.write_bytes(gzip.compress(text))
    assert jackhmmer(haemoglobin[0][1], variant) == jackhmmer(haemoglobin[0][1], database)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a FASTA database"),
        (b">1bna_A mol:na length:2\nAC\n", "no protein sequences"),
        (gzip.compress(b">a\nMKV\n", mtime=0)[:-6], "cut short"),
    ],
)
def test_a_bad_database_is_explained(tmp_path, content, cause):
    (tmp_path / "database").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        jackhmmer("MKV", tmp_path / "database")


def test_insertions_survive_the_way_to_stockholm(tmp_path):
    aligned = row_from_pairwise("KV..LA", "K-ggL*", start=1, length=6)
    assert aligned == "-K-ggLX-"
    rows = [Row("query", "MKVLAG"), Row("a", aligned), Row("b", "MyKVwLAG"), Row("a", "MKVLAA")]
    write_stockholm(tmp_path / "x.sto", rows, 6)
    msa = parse_stockholm((tmp_path / "x.sto").read_text())
    assert msa.sequences == ["MKVLAG", "-K-LX-", "MKVLAG"]
    assert msa.deletion_matrix[1:] == [[0, 0, 0, 2, 0, 0], [0, 1, 0, 1, 0, 0]]
