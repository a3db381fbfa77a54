import json
import logging
from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from openfold.config import model_config
from openfold.data.records import decode_tokens
from openfold.data.sources import TemplateSource
from openfold.data.store import load_target
from openfold.data.templates.placement import Cause
from openfold.errors import InputError
from tests.data.sample_files import (
    OTHER,
    SEQUENCE,
    a3m,
    hhr,
    load_all,
    make_set,
    mmcif,
    origin,
    pdb,
    settings,
    write,
)

PART = SEQUENCE[5:30]


def hit(name, score=20, template=PART, start=0):
    return name, 5, SEQUENCE[5 : 5 + len(template)], start, template, score


def find(root, hits, structures, sequence=SEQUENCE, config=None, **options):
    write(root / "alignments/t/hits.hhr", hhr(SEQUENCE, *hits))
    (root / "templates").mkdir(exist_ok=True)
    for name, text in structures.items():
        write(root / "templates" / name, text)
    source = TemplateSource(root / "templates", **options)
    return load_target([("t", sequence)], root / "alignments", source, config or settings())[
        0
    ].templates


def placed(templates, slot=0):
    """{query residue: template residue}, read from the coordinates."""
    residues = [residue for _, residue in origin(templates.positions[slot])]
    return {int(i): residues[i] for i in np.flatnonzero(templates.mask[slot, :, 1])}


def test_gaps_on_both_sides(tmp_path):
    gapped = ("1tpl_A", 2, "IFVK--TLTGKTITL", 3, "IF-KWWTLSGKTITL", 9)
    templates = find(tmp_path, [gapped], {"1tpl.cif": mmcif({"A": "GSHIFKWWTLSGKTITLGG"})})
    assert decode_tokens(templates.aatype[0]) == "--IF-KTLSGKTITL".ljust(40, "-")
    assert placed(templates) == {2: 3, 3: 4, 5: 5} | {i: i + 2 for i in range(6, 15)}
    assert (templates.names, templates.sum_probs.tolist()) == (("1tpl_A",), [9])


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ("GSH" + PART, {5 + i: 3 + i for i in range(25)}),
        (PART[:9] + "W" + PART[10:], {5 + i: i for i in range(25)}),
        (PART[:12] + PART[13:], {5 + i: i - (i > 12) for i in range(25) if i != 12}),
    ],
    ids=["tagged", "substituted", "deleted"],
)
def test_a_hit_that_differs_from_its_structure_is_realigned(tmp_path, actual, expected):
    templates = find(tmp_path, [hit("1tpl_A")], {"1tpl.cif": mmcif({"A": actual})})
    assert placed(templates) == expected
    assert decode_tokens(templates.aatype[0]).replace("-", "") == actual.removeprefix("GSH")


def test_a_repeat_is_taken_where_the_hit_says(tmp_path):
    templates = find(tmp_path, [hit("1tpl_A", start=25)], {"1tpl.cif": mmcif({"A": PART * 2})})
    assert placed(templates)[5] == 25


@pytest.mark.parametrize(("named", "used"), [("H", "H"), ("C", "K"), ("A", "H"), ("Z", "H")])
def test_author_or_label_chain_and_the_one_used_is_reported(tmp_path, caplog, named, used):
    structure = mmcif({"L": OTHER, "H": PART, "K": PART})
    with caplog.at_level(logging.INFO):
        templates = find(tmp_path, [hit(f"1TPL_{named}")], {"1tpl.cif": structure})
    assert f"templates 1tpl_{used}" in caplog.text
    assert origin(templates.positions[0])[5] == ["LHK".index(used), 0]


def test_each_bad_hit_is_skipped_with_its_cause(tmp_path):
    good = mmcif({"A": PART})
    hits = [
        hit("1tpl_A", template="GC"),
        hit("2tpl_A", template=PART[:9]),
        ("3tpl_A", 0, SEQUENCE, 0, SEQUENCE, 20),
        *(hit(f"{n}tpl_A") for n in range(4, 10)),
        hit("1bad_A"),
        hit("1end_A", score=1),
    ]
    structures = {
        "1tpl.cif": mmcif({"A": "GC"}),
        "5tpl.cif": good[:-9],
        "6tpl.cif": mmcif({"A": OTHER}),
        "7tpl.cif": mmcif({"A": PART}, released="2020-01-02"),
        "8tpl.cif": good.replace(" 38.00 ", " 938.00 "),
        "9tpl.cif": good.partition("ATOM 5 ")[0],
        "1end.cif": mmcif({"A": PART}, released="2020-01-01"),
    }
    obsolete = write(tmp_path / "obsolete.dat", "OBSLTE    31-JUL-94 1BAD\n")
    templates = find(
        tmp_path, hits, structures, max_template_date="2020-01-01", obsolete_path=obsolete
    )
    assert templates.names == ("1end_A",)
    assert [cause for _, cause in templates.rejected] == [
        Cause.SMALL_SHARE,
        Cause.SHORT,
        Cause.DUPLICATE,
        Cause.MISSING,
        Cause.UNREADABLE,
        Cause.OTHER_SEQUENCE,
        Cause.TOO_NEW,
        Cause.TORN,
        Cause.NO_ATOMS,
        Cause.WITHDRAWN,
    ]


def test_the_best_hits_are_taken(tmp_path):
    hits = [hit(f"{n}tpl_A", score) for n, score in enumerate((3, 9, 1, 7))]
    structures = {f"{n}tpl.cif": mmcif({"A": PART}) for n in range(4)}
    config = settings(predict__max_template_hits=3, predict__max_templates=3)
    assert find(tmp_path, hits, structures, config=config).sum_probs.tolist() == [9, 7, 3]


def test_an_obsolete_hit_uses_its_successor(tmp_path):
    obsolete = write(
        tmp_path / "o.dat", "OBSLTE    31-JUL-94 1OLD     2OLD\nOBSLTE    31-JUL-95 2OLD     1NEW\n"
    )
    templates = find(
        tmp_path, [hit("1old_A")], {"1new.cif": mmcif({"X": PART})}, obsolete_path=obsolete
    )
    assert templates.names == ("1new_X",)


def test_the_date_table_spares_opening_a_file(tmp_path):
    dates = write(tmp_path / "d.json", json.dumps({"1TPL": {"release_date": "2021-01-01"}}))
    options = {"max_template_date": "2020-01-01", "release_dates_path": dates}
    templates = find(tmp_path, [hit("1tpl_A")], {"1tpl.cif": "broken"}, **options)
    assert templates.rejected == (("1tpl_A", Cause.TOO_NEW),)


def test_wild_type_hits_serve_a_mutant_but_no_other_protein(tmp_path, caplog):
    structures = {"1tpl.cif": mmcif({"A": PART})}
    mutant = find(tmp_path, [hit("1tpl_A")], structures, SEQUENCE[:9] + "W" + SEQUENCE[10:])
    assert placed(mutant) == {5 + i: i for i in range(25)}
    tagged = find(tmp_path, [hit("1tpl_A")], structures, "HHH" + SEQUENCE)
    assert placed(tagged) == {8 + i: i for i in range(25)}
    assert len(find(tmp_path, [hit("1tpl_A")], structures, SEQUENCE[::-1])) == 0
    assert "rejected 1, found for another query (1tpl_A)" in caplog.text


def test_a_training_template_is_60_days_older_than_its_target(tmp_path):
    source = make_set(tmp_path, {"1abc": {"A": SEQUENCE}}, template_dir=tmp_path / "mmcif")
    write(tmp_path / "mmcif/1abc.cif", mmcif({"A": SEQUENCE}, released="2001-03-02"))
    write(tmp_path / "mmcif/1old.cif", mmcif({"A": PART}, released="2001-01-01"))
    write(tmp_path / "mmcif/1new.cif", mmcif({"A": PART}, released="2001-01-02"))
    hits = hhr(SEQUENCE, hit("1abc_A", start=5), hit("1new_A"), hit("1old_A"))
    write(tmp_path / "alignments/1abc_A/hhr/pdb70_hits.hhr", hits)
    templates = load_all(source)["1abc_A"].templates
    assert templates.names == ("1old_A",)
    assert dict(templates.rejected) == {"1abc_A": Cause.OWN_ENTRY, "1new_A": Cause.TOO_NEW}
    assert (
        len(load_all(replace(source, max_template_date=date(2000, 12, 31)))["1abc_A"].templates)
        == 0
    )


@pytest.mark.parametrize(("multimer", "used"), [(False, "1hhr_A"), (True, "1hmm_A")])
def test_each_model_prefers_its_own_kind_of_hits(tmp_path, multimer, used):
    row = ("-" * 5 + PART).ljust(40, "-")
    write(
        tmp_path / "alignments/t/hmm_output.sto",
        f"# STOCKHOLM 1.0\n1hmm_A/1-25 {row}\n1hmm_B/1-25 {row}\n",
    )
    structures = {name: mmcif({"A": PART, "B": PART}) for name in ("1hhr.cif", "1hmm.cif")}
    templates = find(tmp_path, [hit("1hhr_A")], structures, config=settings(multimer))
    assert (templates.names, placed(templates)) == ((used,), {5 + i: i for i in range(25)})


def test_the_template_folder_is_optional(tmp_path):
    write(tmp_path / "t/hits.hhr", hhr(SEQUENCE, hit("1tpl_A")))
    write(tmp_path / "t/hits.a3m", a3m(SEQUENCE))
    for source, preset in ((None, "model_1"), (TemplateSource(tmp_path / "absent"), "model_3_ptm")):
        (chain,) = load_target([("t", SEQUENCE)], tmp_path, source, model_config(preset))
        assert chain.templates.positions.shape == (0, 40, 37, 3)


def custom(path, config=None):
    source = TemplateSource(path, date(1990, 1, 1), use_custom_template=True)
    return load_target([("t", SEQUENCE)], None, source, config or settings())[0].templates


@pytest.mark.parametrize(
    ("name", "text", "chain", "shift"),
    [
        ("my_model.cif", mmcif({"A": SEQUENCE}, header=False), "A", 0),
        ("My_Model.PDB", pdb({"L": OTHER, "H": "GS" + SEQUENCE}), "H", 2),
        ("my_model.cif", mmcif({"A": "GS" + SEQUENCE.replace("K", "R").replace("T", "S")}), "A", 2),
        ("my_model.pdb", pdb({"A": "A" * 40}), "A", 0),
    ],
    ids=["atoms_only", "second_chain", "homologue", "poly_alanine"],
)
def test_custom_templates(tmp_path, name, text, chain, shift):
    for path in (write(tmp_path / name, text), tmp_path):
        templates = custom(path)
        assert templates.names == (f"my_model_{chain}",)
        assert placed(templates) == {i: i + shift for i in range(40)}


def test_a_custom_template_acts_or_is_reported(tmp_path, caplog):
    with pytest.raises(InputError, match="no PDB or mmCIF file"):
        custom(tmp_path)
    write(tmp_path / "unrelated.pdb", pdb({"A": OTHER}))
    assert len(custom(tmp_path)) == 0
    assert "no templates; rejected 1" in caplog.text
    with pytest.raises(InputError, match="use no templates"):
        custom(tmp_path, model_config("model_3_ptm"))
