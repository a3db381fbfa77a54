"""What people paste where a protein is expected, and other programs' lists of targets."""

import tracemalloc

import pytest

from openfold.data.readers.fasta import read_fasta
from openfold.data.store import load_target
from openfold.data.targets import read_targets
from openfold.errors import InputError
from tests.data.sample_files import OTHER, SEQUENCE, settings, write


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"ubiquitin\n{SEQUENCE}\n", "line 1: 'ubiquitin' looks like a title"),
        (f"My protein 1\n{SEQUENCE.lower()}\n", "line 1: 'My protein' looks like a title"),
        (f"GFP\n{SEQUENCE}\n", "line 1: 'GFP' looks like a title"),
        ("HUMAN SERUM ALBUMIN\nMKWVTFISLLFLF\n", "line 1: .* looks like a title"),
        (f">a\n{SEQUENCE}\n\nSecond chain\n{OTHER}\n", "line 4: 'Second chain' looks like a title"),
        (f">a\n{SEQUENCE}\nlysozyme\n{OTHER}\n", "line 3: 'lysozyme' looks like a title"),
        (f">a\nHuman protein\n{SEQUENCE}\n", "line 2: .* looks like a title"),
        (">a\nORIGIN\n        1 mqifvktltg kt\n", "line 2: this is a GenBank"),
        ("        1 mqifvktltg kt\n//\n", "line 2: this is a GenBank"),
        ("SQ   SEQUENCE   76 AA;\n  MQIFV\n", "line 1: this is a UniProt"),
        (f">P1;1ubq\nubiquitin\n{SEQUENCE}*\n", "line 1: this is a PIR file"),
        (">a\nMet Lys Val\n", "line 2: this is three-letter code"),
        (">a\nMetLys\n", "three-letter code"),
        (">a\nH-Met-Lys-Val-OH\n", "three-letter code"),
        (">a\nALA ALA ALA\n", "three-letter code"),
        (">a\nmetlysvalleu\n", "three-letter code"),
        (">gene\nATGCAGATCTTC\nGTGAAGNNN\n", "line 1: 'gene' is DNA or RNA"),
        (f">a\n{SEQUENCE}:ggcuag\n", "is DNA or RNA"),
        (f">A|protein|\n{SEQUENCE}\n>B|ccd\nSAH\n", "line 3: 'B.ccd' is no protein"),
        (">ligand|name=ethanol\nCCO\n", "is no protein"),
        (">a\n" + "MKVLA" * 20_000, "over the limit of 50,000 residues"),
        (">a\n" + ":".join(["MK"] * 5000), "5,000 chains, over the limit of 3,906"),
        (">a\nMK" + " " * 200_000 + "?\n", "illegal character"),
    ],
    ids=range(23),
)
def test_what_is_no_protein_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=f"typed.*{message}"):
        read_fasta(write(tmp_path / "typed", text))


@pytest.mark.parametrize(
    "lines",
    [
        ["HHHHHH", SEQUENCE],
        ["hhhhhh", SEQUENCE, "ggggsggggs", OTHER],
        ["GAGAGSGAGAGTGAGAGT"],
        ["ALAALAALA"],
        ["GATC"],
        ["VAL"],
        ["MQIFVKTLTG KTITLEVEPS", "DTIEN"],
    ],
)
def test_odd_proteins_are_still_proteins(tmp_path, lines):
    records = read_fasta(write(tmp_path / "typed", "\n".join([">a", *lines])))
    assert records == [("a", "".join(lines).replace(" ", "").upper())]


def test_an_endless_record_is_refused_before_it_is_read(tmp_path):
    path = write(tmp_path / "genome.fasta", ">a\n" + f"{SEQUENCE}\n" * 1_000_000)
    tracemalloc.start()
    with pytest.raises(InputError, match="over the limit"):
        read_fasta(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2


def test_records_that_are_too_much_together_are_refused():
    with pytest.raises(InputError, match="job has 5,000 chains, over the limit"):
        load_target([("a", "MK")] * 5000, None, None, settings(), "job")
    with pytest.raises(InputError, match="has 80,000 residues, over the limit"):
        load_target([("a", SEQUENCE * 1000)] * 2, None, None, settings())


@pytest.mark.parametrize("complexes", [False, True])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,sequence\none,MKV\nmy pair,MK:GS\n", {"one": ("MKV",), "my_pair": ("MK", "GS")}),
        ("sep=;\nDesigns;\n;\nName;Sequence\na;MKV\nb;GS\n;\n", {"a": ("MKV",), "b": ("GS",)}),
        ("score\tseq\n1\tMKV\n2\tGS\n", {"x_1": ("MKV",), "x_2": ("GS",)}),
        (
            ">wt\nMKV\n>T=0.1, sample=1, score=0.9\nMKL\n>T=0.2, sample=1, score=0.8\nMRL\n",
            {"wt": ("MKV",), "x_T0.1_sample1": ("MKL",), "x_T0.2_sample1": ("MRL",)},
        ),
        (
            ">wt\nMK/GS\n>wt, id=1, T=0.1, seed=1\nMR:GS\n",
            {"wt": ("MK", "GS"), "x_id1": ("MR", "GS")},
        ),
    ],
    ids=["colabfold", "excel", "nameless", "proteinmpnn", "ligandmpnn"],
)
def test_rows_and_designs_are_targets_of_their_own(tmp_path, text, expected, complexes):
    targets, failures = read_targets(write(tmp_path / "x.txt", text), complexes)
    assert ({target.name: target.sequences for target in targets}, failures) == (expected, {})


def test_a_folders_table_is_read_unless_it_only_describes_fasta_files(tmp_path):
    write(tmp_path / "queries.csv", "id,sequence\nrow,MKV\n")
    assert [target.name for target in read_targets(tmp_path, False)[0]] == ["row"]
    write(tmp_path / "x.fasta", ">record\nMKV\n")
    assert [target.name for target in read_targets(tmp_path, False)[0]] == ["record"]


@pytest.mark.parametrize(("copies", "warns"), [(1, True), (2, False), (3, True)])
def test_copies_that_an_alignment_announces_are_compared(tmp_path, caplog, copies, warns):
    write(tmp_path / "t.a3m", f"#{len(SEQUENCE)}\t2\n>101\n{SEQUENCE}\n")
    load_target([(f"t_{n}", SEQUENCE) for n in range(copies)], tmp_path, None, settings(), "t")
    assert (f"made for 2 copies, but the target has {copies}" in caplog.text) == warns


def test_copies_in_the_rcsbs_headers_are_pointed_out(tmp_path, caplog):
    read_targets(write(tmp_path / "x.fa", f">2HHB_1|Chains A, C|Hemoglobin\n{SEQUENCE}\n"), True)
    assert "the copies A, C" in caplog.text


def test_a_prediction_names_the_files_that_it_does_not_use(tmp_path, caplog):
    write(tmp_path / "t/msa.aligned.pqt", b"PAR1")
    load_target([("t", SEQUENCE)], tmp_path, None, settings())
    assert "not used" in caplog.text and "msa.aligned.pqt" in caplog.text
