import pytest

from openfold.data.readers.fasta import read_fasta, read_sequence_table
from openfold.data.readers.hits import read_hhr, read_hmmsearch
from openfold.data.readers.lists import read_names, read_obsolete
from openfold.data.readers.structure import read_structure
from openfold.errors import InputError
from tests.data.sample_files import SEQUENCE, hhr, pdb, write

HHR = hhr(SEQUENCE, ("1abc_A", 2, "IFVK--TLTG", 4, "IF-KAATLSG", 9.5))


@pytest.mark.parametrize(
    ("text", "records"),
    [
        ("mkv la\n", [("typed", "MKVLA")]),
        (";note\n> a b \n  1 mkvla gg 7\n", [("a b", "MKVLAGG")]),
        (">a\nMKV*:\nLA*\n", [("a", "MKV:LA")]),
    ],
)
def test_fasta_as_typed(tmp_path, text, records):
    assert read_fasta(write(tmp_path / "typed.fasta", text)) == records


@pytest.mark.parametrize(
    "text",
    [
        "1abc_A\n# note\n1ABD # too\n",
        '1abc_A, "1ABD"',
        '["1abc_A", "1ABD"]',
        '{"0": "1abc_A", "1": "1ABD"}',
    ],
)
def test_name_lists(tmp_path, text):
    assert read_names(write(tmp_path / "list", text)) == ["1abc_A", "1ABD"]


def test_obsolete_entries_are_followed_to_the_end(tmp_path):
    lines = ["1AAA     1BBB", "1BBB     1CCC 1DDD", "2AAA     2BBB", "2BBB", "3AAA     3AAA"]
    path = write(tmp_path / "obsolete.dat", "".join(f"OBSLTE    31-JUL-94 {x}\n" for x in lines))
    expected = {"1aaa": "1ccc", "1bbb": "1ccc", "2aaa": None, "2bbb": None, "3aaa": "3aaa"}
    assert read_obsolete(path) == expected


@pytest.mark.parametrize(
    "text",
    [
        "# STOCKHOLM 1.0\n#=GS 1dna_B/1-4 DE mol:na\n1dna_B/1-4 A0..GT\n1abc_A/3-6 MQa.I-\n",
        "# STOCKHOLM 1.0\nquery MQ--IF\n1abc_A/3-6 MQA-I-\n#=GC RF xx..xx\n//\n",
        ">1abc_A/3-6 mol:protein length:9\nMQa\nI-\n>1dna_B/1-4 mol:na length:4\nA0GT\n",
    ],
    ids=["by_case", "by_reference", "a3m"],
)
def test_hmmsearch_keeps_protein_hits(tmp_path, text):
    (hit,) = read_hmmsearch(write(tmp_path / "hits", text))
    assert (hit.name, hit.template_start, hit.aligned_cols) == ("1abc_A", 2, 3)
    assert (hit.query, hit.template) == ("XX-XX", "MQAI-")


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_fasta, "\n", "holds no sequence"),
        (read_fasta, ">a\n>b\nMK\n", "line 1: 'a' has an empty sequence"),
        (read_fasta, ">a\nMK::LA\n", "line 1: 'a' has an empty sequence"),
        (read_fasta, ">a\nMK\nM-K\n", "line 3: illegal character '-'"),
        (read_fasta, ">a\nMK*\nLA\n", "line 1: 'a' has a stop"),
        (read_fasta, "My proteins\n>a\nMK\n", "line 1: text before the first"),
        (read_hhr, HHR.partition("T 1abc")[0], "line 6: this hit is incomplete"),
        (read_hhr, HHR[:-12], "line 11: expected a name"),
        (read_names, "# nothing\n", "lists no names"),
        (read_obsolete, "1abc\n", "no OBSLTE line"),
    ],
)
def test_errors_give_file_line_and_cause(tmp_path, read, text, message):
    with pytest.raises(InputError, match=f"typed.*{message}"):
        read(write(tmp_path / "typed", text))


@pytest.mark.parametrize(
    "form", ["Details,,Values\n{}", "Chains, as of May\n{}", "```csv\n{}```\n"]
)
def test_what_surrounds_a_table_is_not_read_as_its_rows(tmp_path, form):
    names = write(tmp_path / "x.csv", form.format("pdb,chain,length\n1ubq,A,76\n"))
    assert read_names(names) == ["1ubq_A"]
    targets = write(tmp_path / "y.csv", form.format("id,sequence,note\nq,MKVLA,x\n"))
    assert read_sequence_table(targets) == [("q", "MKVLA")]


def test_a_pdb_file_may_be_pasted_from_a_web_page(tmp_path):
    text = pdb({"A": "MQIFV"})
    clean = read_structure(write(tmp_path / "a.pdb", text)).chains["A"]
    pasted = read_structure(write(tmp_path / "b.pdb", text.replace(" ", "\xa0"))).chains["A"]
    assert (pasted.sequence, pasted.positions.tolist()) == ("MQIFV", clean.positions.tolist())
