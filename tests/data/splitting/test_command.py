import csv
import json
import os
import shlex
import shutil
from itertools import cycle

import pytest

from openfold.cli.main import main
from openfold.data.catalog.build import build_catalog
from openfold.data.readers.structure import read_structure
from tests.cli.test_data_commands import sources
from tests.data.sample_files import load_all, make_set, mmcif, pdb, settings, write
from tests.data.splitting.biopython_identity import OPENINGS, identity
from tests.data.splitting.sequences import homologue, protein
from tests.support import REPOSITORY, shared_path

ODD_NAMES = [
    *("my design", "My Design", "v1.2.final", "design", "design_A", "design_2", "a_b_c", "_"),
    *("β-Lactamase", "蛋白质 1", "İ", "a,b;c", "#1", "50%", "a%20b", "a b", "it's", '"q"', "[1]"),
    *("=1+1", "-x", " lead", "trail ", "two\nlines", "back\\slash", "id", "x.pdb", "1ABC", "1abcA"),
    *("7", "AF_1", "pdb_00002abc", "t_model_1_relaxed", "ab", os.fsdecode(b"caf\xe9")),
]


def run(*arguments):
    return main([str(argument) for argument in arguments])


def both_sets(structures, folder, alignments="none", multimer=False):
    """As training reads them."""
    flags = ["--train_filter_path", folder / "train.txt", "--val_filter_path", folder / "val.txt"]
    found = sources(structures, alignments, *flags, "--cluster_file", folder / "clusters.txt")
    return [build_catalog(source, settings(multimer)) for source in found.given()]


def sequences(catalog):
    return [catalog.sequence(index) for index in range(len(catalog))]


def test_real_structures_under_other_names_share_no_homologue(tmp_path):
    (structures := tmp_path / "My Set").mkdir()
    forms = cycle(["My Protein {}", "v1.{}.final", "DESIGN_{}_B", "β-Ketoacyl_合成 {}", "{}"])
    for number, path in enumerate(sorted(shared_path("data/pdb_format_set/structures").iterdir())):
        shutil.copy(path, structures / (next(forms).format(number) + "".join(path.suffixes)))
    assert run("split", structures, tmp_path, "--val_size", "40%") == 0

    lists = [(tmp_path / name).read_text().splitlines() for name in ("train.txt", "val.txt")]
    train, validation = (
        [c.sequence for name in names for c in read_structure(structures / name).chains.values()]
        for names in lists
    )
    assert len(validation) == 25 and len(train) >= 35
    assert max(identity(a, b, gap) for a in validation for b in train for gap in OPENINGS) <= 0.3
    read_back = [sorted(sequences(catalog)) for catalog in both_sets(structures, tmp_path)]
    assert read_back == [sorted(train), sorted(validation)]


@pytest.mark.parametrize("chain_ids", ["A", "AB", "12", " "])
def test_any_file_name_comes_back_from_the_lists(tmp_path, chain_ids):
    for number, name in enumerate(ODD_NAMES):
        family = protein(number // 2, 60)
        chains = {c: homologue(family, 0.9, number * 2 + n) for n, c in enumerate(chain_ids)}
        write(tmp_path / "set" / f"{name}.pdb", pdb(chains))
    flags = ["--val_size", 16, "--allow_chance_matches"]
    assert run("split", tmp_path / "set", tmp_path, *flags) == 0

    train, validation = both_sets(tmp_path / "set", tmp_path)
    assert train.num_entries + validation.num_entries == len(ODD_NAMES)
    found = sequences(train) + sequences(validation)
    assert len(set(found)) == len(found) == len(ODD_NAMES) * len(chain_ids)
    assert len({*train.names, *validation.names}) == len(found)
    assert any("100.0% of the chains" in note for note in train.notes)
    assert set(train.cluster_sizes) <= {len(chain_ids), 2 * len(chain_ids)}
    assert not any(line[0] in "=+-@" for line in (tmp_path / "train.txt").read_text().splitlines())
    assert [c.sequence for c in load_all(sources(tmp_path / "set", "none").train).values()]


def test_complexes_stay_whole_with_their_alignments(tmp_path):
    entries = {f"{n}abc": {"A": protein(n), "B": protein(10 + n)} for n in range(1, 6)}
    source = make_set(tmp_path, entries)
    write(source.structure_dir / "5abc.cif", mmcif(entries["5abc"], released="2020-01-01"))
    write(source.structure_dir / "broken.cif", "no structure")
    assert run("split", source.structure_dir, tmp_path, "--val_after", "2019-12-31") == 0
    train, validation = both_sets(source.structure_dir, tmp_path, source.alignment_dir, True)
    assert (len(train), validation.names.tolist()) == (8, [b"5abc_A", b"5abc_B"])
    record = json.loads((tmp_path / "split.json").read_text())
    assert record["dropped"] == {"unreadable structure": ["broken"]}
    assert (record["format_version"], record["rule"]["val_after"]) == (1, "2019-12-31")


@pytest.fixture
def small_set(tmp_path):
    for number, name in enumerate(ODD_NAMES[:3] + ODD_NAMES[8:10]):
        write(tmp_path / "it's mine" / f"{name}.pdb", pdb({"A": protein(number, 50)}))
    return tmp_path / "it's mine"


def test_a_split_is_not_overwritten_unasked(small_set, tmp_path, capsys):
    mine = write(tmp_path / "out/val.txt", "mine\n")
    assert run("split", small_set, mine.parent) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (list(mine.parent.iterdir()), mine.read_text()) == ([mine], "mine\n")
    assert run("split", small_set, mine.parent, "--overwrite", "--val_size", 9) == 1
    assert mine.read_text() == "mine\n"
    assert run("split", small_set, mine.parent, "--overwrite") == 0
    assert (small_set / mine.read_text().strip()).is_file()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--date_only", "needs --val_after"),
        ("--date_only --val_after 2020-01-01 --allow_chance_matches", "cannot act"),
        ("--mmseqs /no/such/program", "Cannot run"),
        ("--seed -1", "0 or more"),
        ("--max_identity 100", "not a share below 1"),
        ("--max_identity nan", "not a share below 1"),
        ("--val_size 2.5", "neither a count nor a share"),
    ],
)
def test_bad_flags_are_refused(small_set, tmp_path, capsys, flags, message):
    try:
        assert run("split", small_set, tmp_path / "out", *flags.split()) == 1
    except SystemExit as stop:
        assert stop.code == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.fixture
def beside_weights(tmp_path, monkeypatch):
    from openfold.model.model import AlphaFold
    from openfold.weights.saving import save_weights
    from tests.support import micro_config

    monkeypatch.chdir(tmp_path)
    config = micro_config(overrides={"data.data_module.data_loaders.num_workers": 0})
    save_weights(AlphaFold(config).state_dict(), config, "start.safetensors")


def commands_in(text):
    lines = text.replace("\\\n", "").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.strip().startswith("openfold ")]


@pytest.mark.slow
def test_the_tutorials_four_commands_end_in_a_verdict(small_set, tmp_path, capsys, beside_weights):
    small_set.rename("structures")
    write(tmp_path / "uniref90.fasta", f">relative\n{homologue(protein(0, 50), 0.8)}\n")
    split, align, train, evaluate = commands_in((REPOSITORY / "docs/own_structures.md").read_text())
    assert run(*split, "--allow_chance_matches") == run(*align) == 0
    assert run(*train, "--max_steps", 1, "--accelerator", "cpu") == run(*evaluate) == 0
    said = "".join(capsys.readouterr())
    assert "Take run/best.safetensors" in said
    assert "No verdict on" in said or "holds the same weights" in said  # of a single chain


@pytest.mark.slow
def test_the_printed_commands_run(small_set, tmp_path, capsys, beside_weights):
    assert run("split", small_set, "my split", "--val_size", 2, "--allow_chance_matches") == 0
    train, evaluate = commands_in(capsys.readouterr().out.replace("WEIGHTS", "start.safetensors"))
    assert run(*train, "--max_steps", 1, "--accelerator", "cpu") == 0
    assert run(*evaluate) == 0
    listed = (tmp_path / "my split/val.txt").read_text().lower().splitlines()
    with open(tmp_path / "evaluation/chains.csv") as table:
        assert {row["target"].lower() + ".pdb" for row in csv.DictReader(table)} == set(listed)
