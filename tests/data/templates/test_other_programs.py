"""Hits in tables, and the backbones of design programs."""

import subprocess

import pytest

from openfold.data.sources import TemplateSource
from openfold.data.store import load_target
from openfold.data.templates.placement import Cause
from tests.data.sample_files import OTHER, SEQUENCE, a3m, mmcif, origin, pdb, settings, write
from tests.data.templates.test_templates import placed
from tests.support import require_program

QUERY = SEQUENCE + OTHER
# Three residues come before the query's, two are inserted after its 20th, and two are left out.
TEMPLATE = "GGG" + QUERY[:20] + "WW" + QUERY[20:50] + QUERY[52:]
PLACES = {i: i + (5 if 20 <= i < 50 else 3) for i in range(74) if i not in (50, 51)}
ALIGNED = (QUERY[:20] + "--" + QUERY[20:], TEMPLATE[3:55] + "--" + TEMPLATE[55:])


def row(name="1tpl_A", start=4, *extra, identity=0.947):
    fields = (101, name, identity, 76, 0, 2, 1, 74, start, start + 73, "1E-30", 120, *extra)
    return "\t".join(map(str, fields)) + "\n"


def find(root, text, name="t/pdb70.m8", structure="1tpl.cif"):
    write(root / "alignments" / name, text)
    write(root / "templates" / structure, mmcif({"B": OTHER[::-1], "A": TEMPLATE}))
    source = TemplateSource(root / "templates")
    return load_target([("t", QUERY)], root / "alignments", source, settings())[0].templates


@pytest.mark.parametrize(
    "text",
    [
        row("1tpl_A", 4, "20M2D30M2I22M"),
        row("1tpl.cif.gz_A", 4, *ALIGNED),
        "# BLASTP\n" + row("pdb|1TPL|A", identity=94.7),
        row("pdb_00001tpl_B", 1, "20M2D30M2I22M"),
    ],
    ids=["cigar", "aligned_sequences", "no_gaps_given", "other_chain_and_numbering"],
)
def test_a_table_places_its_template(tmp_path, text):
    templates = find(tmp_path, text)
    assert templates.names == ("1tpl_A",) and placed(templates) == PLACES


def test_the_tables_own_alignment_is_kept(tmp_path):
    templates = find(tmp_path, row("1tpl_A", 4, "30M", identity=0.667))
    assert placed(templates) == {i: i + 3 for i in range(30)}


def test_colabfolds_file_name_and_an_extended_id(tmp_path):
    templates = find(tmp_path, row(), "t_pdb100_230517.m8", "pdb_00001tpl.cif")
    assert placed(templates) == PLACES


def test_another_querys_hit_and_other_columns_are_reported(tmp_path):
    write(tmp_path / "templates/2tpl.cif", mmcif({"A": SEQUENCE[::-1]}))
    write(tmp_path / "alignments/t/own.m8", "101\t1tpl_A\t1E-30\n")
    rejected = dict(find(tmp_path, row("2tpl_A", 1, "40M")).rejected)
    assert rejected["2tpl_A"] == Cause.NOT_AS_LISTED
    assert "line 1: expected the 12 columns" in rejected["own.m8"]


@pytest.mark.slow
def test_what_mmseqs_writes_is_placed_as_it_says(tmp_path, monkeypatch):
    require_program("mmseqs")
    monkeypatch.setattr("openfold.data.templates.table_hits.MIN_HOMOLOGY_SCORE", float("inf"))
    write(tmp_path / "query.fasta", a3m(QUERY))
    write(tmp_path / "pdb.fasta", f">1tpl_A\n{TEMPLATE}\n")
    columns = (
        "query,target,fident,alnlen,mismatch,gapopen,qstart,qend,tstart,tend,evalue,bits,cigar"
    )
    command = "mmseqs easy-search query.fasta pdb.fasta hits.m8 tmp --threads 1 -k 5 -s 1 -v 1"
    subprocess.run([*command.split(), "--format-output", columns], cwd=tmp_path, check=True)
    assert placed(find(tmp_path, (tmp_path / "hits.m8").read_text())) == PLACES


@pytest.mark.parametrize(
    ("backbone", "designs", "chains"),
    [
        (["G" * 20] * 2, [SEQUENCE[:20]] * 2, [0, 0]),
        ([OTHER[:20]] * 3, [SEQUENCE[:20]], [0]),
        (["G" * 20] * 2, [SEQUENCE[:20], SEQUENCE[20:]], [0, 1]),
        ([OTHER, "G" * 15 + "HWRYC"], [SEQUENCE[:20], OTHER], [1, 0]),
        ([OTHER, OTHER[:20]], [SEQUENCE[:20]], [None]),
    ],
    ids=["homodimer", "redesigned_trimer", "heterodimer", "binder", "no_backbone"],
)
def test_designs_find_their_backbones(tmp_path, backbone, designs, chains):
    path = write(tmp_path / "design.pdb", pdb(dict(zip("ABC", backbone, strict=False))))
    named = [(f"c{n}", design) for n, design in enumerate(designs)]
    loaded = load_target(named, None, TemplateSource(path, use_custom_template=True), settings())
    for chain, source in zip(loaded, chains, strict=True):
        expected = [] if source is None else [[[source, i] for i in range(len(chain.sequence))]]
        assert [origin(positions) for positions in chain.templates.positions] == expected
