import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from openfold.cli.data import check_data
from openfold.cli.flags.data import sources_from
from openfold.cli.main import run_command
from openfold.errors import InputError
from tests.data.sample_files import (
    OTHER,
    SEQUENCE,
    a3m,
    assert_same_chains,
    example_source,
    forbid_parsing,
    hhr,
    load_all,
    make_set,
    write,
)


def sources(*arguments):
    parser = argparse.ArgumentParser()
    check_data.add_arguments(parser)
    return sources_from(parser.parse_args(map(str, arguments)))


def run(command, source, *arguments):
    folders = [source.structure_dir, source.alignment_dir, source.template_dir or "none"]
    return run_command(command, map(str, [*folders, "--config_preset", "tiny", *arguments]))


def test_old_spellings_and_legacy_flags(caplog):
    found = sources(
        *["s", "a", "t", "2021-10-10", "--train_prot_data_cache_path", "c.json"],
        *["--train_mapping_path", "m.json", "--kalign_binary_path", "kalign"],
        *["--distillation_data_dir", "d", "--distillation_alignment_dir", "e"],
        *["--_distillation_structure_index_path", "i.json", "--feature_cache_dir", "none"],
    )
    assert (found.train.chain_cache_path, found.train.filter_path) == (
        Path("c.json"),
        Path("m.json"),
    )
    assert found.distillation.structure_index_path == Path("i.json")
    assert (found.validation, found.train.cache_dir) == (None, None)
    assert "--kalign_binary_path has no effect" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--val_data_dir v", "needs both --val_data_dir and --val_alignment_dir"),
        ("--distillation_filter_path f", "needs both --distillation_data_dir"),
        ("--use_single_seq_mode true", "not supported"),
        ("--train_filter_path f --train_mapping_path m", "not both"),
    ],
)
def test_a_flag_that_cannot_act_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        sources("s", "a", *flags.split())


def test_check_data_finds_each_kind_of_fault(tmp_path, capsys):
    entries = {"1abc": dict.fromkeys("ABC", SEQUENCE), "2abc": {"A": OTHER}}
    source = make_set(tmp_path, entries, template_dir=tmp_path / "mmcif")
    validation = make_set(tmp_path / "val", {"3abc": {"A": SEQUENCE, "B": OTHER[::-1]}})
    (source.structure_dir / "2abc.cif").unlink()
    write(source.alignment_dir / "1abc_B/hits.a3m", a3m("A" + SEQUENCE[1:]))
    write(source.alignment_dir / "1abc_C/hits.a3m", a3m(SEQUENCE, "AC"))
    write(
        source.alignment_dir / "1abc_A/x.hhr",
        hhr(SEQUENCE, ("9TPL_A", 0, SEQUENCE[:20], 0, OTHER[:20], 5)),
    )
    flags = [
        "--val_data_dir",
        validation.structure_dir,
        "--val_alignment_dir",
        validation.alignment_dir,
    ]
    assert (
        run("check-data", source, *flags, "--output", tmp_path / "audit.json", "--workers", 1) == 0
    )

    text, audit = capsys.readouterr().out, json.loads((tmp_path / "audit.json").read_text())
    train = audit["sets"]["train"]
    assert {name: c["msa_rows"] for name, c in train["chains"].items()} == {
        "1abc_A": 3,
        "1abc_B": 1,
    }
    assert (list(train["dropped"]), list(train["mismatches"])) == (["2abc_A", "1abc_C"], ["1abc_B"])
    assert train["missing_templates"] == ["9tpl"]
    assert list(audit["validation_overlap"]) == ["3abc_A"]
    for part in (
        "2abc_A: no structure file",
        "hits.a3m, line 3",
        "9tpl",
        "3abc_A: 1abc_A",
        "MSA depth",
    ):
        assert part in text
    assert ["32", "to", "<64", "2", "#" * 40] in [line.split() for line in text.splitlines()]


def test_check_data_fails_when_nothing_loads(tmp_path, capsys):
    source = make_set(tmp_path, {"1abc": {"A": SEQUENCE}})
    write(source.alignment_dir / "1abc_A/hits.a3m", "broken")
    assert run("check-data", source, "--quick") == 0
    assert run("check-data", source) == 1
    assert "No chain of the train set" in capsys.readouterr().err


def test_training_parses_nothing_after_prepare_data(tmp_path, capsys, monkeypatch):
    source, out = example_source(), tmp_path / "out"
    expected = load_all(source)
    flags = ["--cache_json_dir", out, "--alignment_db_dir", out, "--shards", 2, "--workers", 2]
    flags += ["--feature_cache_dir", tmp_path / "cache"]
    assert run("prepare-data", source, *flags) == 0
    advice = shlex.split(capsys.readouterr().out.partition("Train with:")[2])

    forbid_parsing(monkeypatch)
    prepared = sources(source.structure_dir, out, source.template_dir, *advice).train
    assert_same_chains(load_all(prepared), expected)
    assert run("prepare-data", source, *flags) == 0


def test_written_files_have_upstreams_layout(tmp_path):
    source = make_set(tmp_path, {"1abc": {"A": SEQUENCE, "B": SEQUENCE, "C": OTHER}})
    out, clusters = tmp_path / "out", write(tmp_path / "clusters.txt", "1ABC_1 2ABC_1\n")
    write(source.alignment_dir / "9bad_A/hits.a3m", b"\x1f\x8bbroken")
    flags = ["--cache_json_dir", out, "--alignment_db_dir", out, "--cluster_file", clusters]
    assert run("prepare-data", source, *flags, "--skip_features") == 0

    header = {"release_date": "2000-01-01", "resolution": 2.0}
    chains = json.loads((out / "chain_data_cache.json").read_text())
    assert chains["1abc_B"] == header | {"seq": SEQUENCE, "cluster_size": 3, "entity_id": "1"}
    assert json.loads((out / "mmcif_cache.json").read_text())["1abc"] == header | {
        "chain_ids": ["A", "B", "C"],
        "seqs": [SEQUENCE, SEQUENCE, OTHER],
        "no_chains": 3,
        "cluster_sizes": [3, 3, -1],
        "entity_ids": ["1", "1", "2"],
    }
    index = json.loads((out / "alignment_db.index").read_text())
    assert list(index) == ["1abc_A", "1abc_B", "1abc_C"]
    assert index["1abc_A"] == index["1abc_B"]
    ((name, offset, length),) = index["1abc_C"]["files"]
    packed = (out / index["1abc_C"]["db"]).read_bytes()[offset : offset + length]
    assert packed == (source.alignment_dir / "1abc_C" / name).read_bytes()
    assert_same_chains(load_all(replace(source, alignment_dir=out)), load_all(source))


def test_prepare_data_fails_if_it_cannot_cache(tmp_path, capsys):
    source = make_set(tmp_path, {"1abc": {"A": SEQUENCE}})
    assert run("prepare-data", source, "--feature_cache_dir", write(tmp_path / "file", "")) == 1
    assert "cannot fill the feature cache" in capsys.readouterr().err
