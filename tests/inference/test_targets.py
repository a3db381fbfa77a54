import gzip

import pytest

from openfold.data.targets import chain_ids, read_targets, safe_name
from openfold.errors import InputError


def targets_of(tmp_path, text, complexes):
    (tmp_path / "my file.fasta").write_text(text)
    targets, failures = read_targets(tmp_path, complexes)
    assert failures == {}
    return {target.name: list(target.chains) for target in targets}


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("1abc_A lysozyme", "1abc_A"),
        ("design-7.2\tv2", "design-7.2"),
        ("sp|P61626|LYSC_HUMAN Lysozyme C", "sp_P61626_LYSC_HUMAN"),
        ("../../etc/x", "etc_x"),
        ("C:\\x", "C__x"),
        ("<b>x</b>", "b_x__b_"),
        ("-rf", "rf"),
        ("α-globin", "α-globin"),
        ("..", ""),
    ],
)
def test_names(header, name):
    assert safe_name(header) == name


def test_long_names_fit_a_file_name_and_stay_distinct():
    names = {safe_name("é" * 300 + end) for end in "ab"}
    assert len(names) == 2 and all(len(name.encode()) <= 120 for name in names)


def test_records_are_chains_for_multimer_weights_and_targets_otherwise(tmp_path):
    text = ">b x\nmk v*\n\n>a\nGS\n"
    assert targets_of(tmp_path, text, True) == {"b-a": [("b", "MKV"), ("a", "GS")]}
    assert targets_of(tmp_path, text, False) == {"a": [("a", "GS")], "b": [("b", "MKV")]}


@pytest.mark.parametrize("complexes", [False, True])
def test_a_colon_makes_a_record_its_own_complex(complexes, tmp_path):
    assert targets_of(tmp_path, ">p\nMKV:\nGS\n>q\nWW\n", complexes) == {
        "p": [("p_A", "MKV"), ("p_B", "GS")],
        "q": [("q", "WW")],
    }


@pytest.mark.parametrize("text", ["MKV\n", ">\nMKV\n", ">..\nMKV"])
def test_the_file_names_a_record_that_has_no_name(text, tmp_path):
    assert list(targets_of(tmp_path, text, False)) == ["my_file"]


def test_a_folder_is_read_shortest_first_and_bad_files_are_set_aside(tmp_path):
    (tmp_path / "a.FASTA").write_text(">long\nMKVLA\n")
    (tmp_path / "a copy.fa.txt").write_text(">long\nMKVLA\n")
    (tmp_path / "b.fa.gz").write_bytes(gzip.compress(b">short\nMK\n"))
    (tmp_path / "._a.fasta").write_bytes(b"\0\5")
    (tmp_path / "bad.fasta").write_text(">bad\nMK?\n")
    (tmp_path / "twins.fasta").write_text(">twin 1\nMK\n>twin 2\nMV\n")
    targets, failures = read_targets(tmp_path, False)
    assert [target.name for target in targets] == ["short", "long"]
    assert failures.keys() == {"bad.fasta", "twin"}
    assert "line 2" in failures["bad.fasta"] and "twins.fasta" in failures["twin"]


def test_a_folder_without_fasta_files_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"holds no file that ends in \.fasta"):
        read_targets(tmp_path, False)


@pytest.mark.parametrize(
    ("names", "ids"),
    [(["1a0q_L", "H"], "LH"), (["x_A", "y_A"], "AB"), (["x_B", "y"], "AB"), (["2gtl_D"], "A")],
)
def test_chain_ids_come_from_the_names_where_those_give_them(names, ids):
    assert chain_ids(names) == tuple(ids)
