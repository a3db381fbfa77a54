"""Both sets from one folder, with or without alignments, and the leaks between them."""

import json

import pytest

from openfold.data.catalog.build import build_catalog
from openfold.errors import InputError
from tests.cli.test_data_commands import run, sources
from tests.data.catalog.test_build import names
from tests.data.sample_files import load_all, make_set, settings, write
from tests.data.splitting.biopython_identity import identity
from tests.data.splitting.sequences import homologue, protein

ENTRIES = {
    "1abc": {"A": protein(1), "P": protein(1)[10:14]},
    "2abc": {"A": protein(2)},
    "3abc": {"A": protein(1)[:30] + homologue(protein(1)[30:], 0.8), "B": protein(3)},
}


@pytest.mark.parametrize("aligned", [True, False])
def test_a_listed_chain_validates_and_its_entry_does_not_train(tmp_path, aligned):
    source = make_set(tmp_path, ENTRIES)
    listed, alignments = write(tmp_path / "val.txt", "3ABC_A\n"), source.alignment_dir
    found = sources(
        source.structure_dir, alignments if aligned else "none", "--val_filter_path", listed
    )
    assert names(build_catalog(found.train, settings())) == ["1abc_A", "1abc_P", "2abc_A"]
    depths = {name: len(chain.msa) for name, chain in load_all(found.validation).items()}
    assert depths == {"3abc_A": 3 if aligned else 1}


def test_flags_about_alignments_are_answered_when_there_are_none(caplog):
    with pytest.raises(InputError, match="is about alignments"):
        sources("s", "none", "--alignment_index_path", "i")
    found = sources("s", "none", "templates", "--val_data_dir", "v")
    assert found.validation.alignment_dir is None
    assert "gets no templates" in caplog.text


def test_check_data_names_a_homologue_that_a_peptide_would_hide(tmp_path, capsys):
    source, listed = make_set(tmp_path, ENTRIES), write(tmp_path / "val.txt", "3abc\n")
    flags = ["--val_filter_path", listed, "--quick", "--output", tmp_path / "audit.json"]
    assert run("check-data", source, *flags) == 0

    found = json.loads((tmp_path / "audit.json").read_text())["validation_nearest"]
    expected = identity(ENTRIES["3abc"]["A"], protein(1))
    assert found["3abc_A"] == {
        "nearest": {"chain": "1abc_P", "identity": 1, "length": 4},
        "homologue": {"chain": "1abc_A", "identity": expected, "length": 100},
    }
    assert found["3abc_B"]["homologue"] is None
    text = capsys.readouterr().out
    assert f"homologue 1abc_A, {expected:.1%} of 100 residues" in text
    assert "Their scores will be too good" in text
