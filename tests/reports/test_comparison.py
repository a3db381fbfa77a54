import json
import re
from pathlib import Path

import pytest

from openfold.cli.main import run_command
from openfold.config import default_config
from openfold.reports.comparison_page import compare_runs
from openfold.reports.labels import distinct_labels
from openfold.reports.run_differences import differing_settings
from tests.reports.example_runs import run_folder


def test_new_old_and_empty_runs_are_compared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, scores, rate in (("new", [0.5, 0.7, 0.6], 0.1), ("old", [0.4, 0.3], 0.2)):
        config = {"optimizer": {"learning_rate": rate, "eps": 1}, "run": {"output_dir": name}}
        run_folder(tmp_path / name, scores, config)
    Path("old/summary.json").unlink()
    Path("empty").mkdir()
    Path("empty/config.json").write_text("{")
    Path("link").symlink_to("new")
    Path("notes.txt").touch()
    assert run_command("compare", ["new", "old", "empty", "link", "notes.txt"]) == 0
    lines = [re.split("  +", line) for line in capsys.readouterr().out.splitlines()]
    assert lines[:4] == [
        ["Run", "Start", "Best", "At step", "Last", "Validated by", "Status", "Steps"],
        ["new", "0.500", "0.700", "10", "0.600", "lDDT-Cα", "finished", "20 of 20"],
        ["old", "0.400", "0.400", "0", "0.300", "lDDT-Cα", "unknown", "10"],
        ["empty", *"–––––", "unknown", "0"],
    ]
    assert lines[6:8] == [["", "optimizer.learning_rate: 0.1 | 0.2 | –"], [""]]
    page = Path("comparison.html").read_text()
    assert re.findall("<figcaption>([^<]*)", page) == [
        "lDDT-Cα, validation",
        "Total loss, training",
    ]
    assert "Loss scale 1" in page


@pytest.mark.parametrize(
    ("other", "how"),
    [
        ({"metric": "dockq"}, "by different metrics"),
        ({"config": {"run": {"validation.chains": "9"}}}, "on different chains"),
    ],
)
def test_runs_that_were_validated_differently_have_no_leader(tmp_path, other, how):
    first = run_folder(tmp_path / "a", [0.5, 0.6], {"run": {"validation.chains": "8"}})
    said = compare_runs([first, run_folder(tmp_path / "b", [0.7], **other)], tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert how in said
    assert how in page
    assert ' leader"' not in page


def test_other_starting_weights_and_code_are_differences(tmp_path):
    runs = [run_folder(tmp_path / name, [0.5], {"preset": "tiny"}) for name in "abcd"]
    for run, weights in zip(runs, ({"tensors_sha256": "f" * 64}, None), strict=False):
        job = {"code": {"commit": run.name}, "libraries": {"torch": "2"}}
        (run / "origin.json").write_text(json.dumps({"jobs": [job], "init_weights": weights}))
    (runs[2] / "origin.json").write_text("[]")
    assert compare_runs(runs, tmp_path / "page.html").split("runs:\n")[1].splitlines() == [
        "  origin.code.commit: a | b | – | –",
        "  origin.init_weights: tensors ffffffffffff | null | – | –",
    ]


def test_a_setting_that_an_older_run_lacks_counts_as_its_default():
    rate = default_config().optimizer.learning_rate
    old = {"preset": "tiny"}
    assert differing_settings([old, old | {"optimizer.learning_rate": rate}]) == {}
    assert differing_settings([old, old | {"optimizer.learning_rate": 7}]) == {
        "optimizer.learning_rate": [str(rate), "7"]
    }


def test_labels_are_as_short_as_tells_them_apart():
    paths = [Path("/runs", name) for name in ("a/seed0", "b/seed0", "b/seed1", "b/seed1")]
    assert distinct_labels(paths) == ["a/seed0", "b/seed0", "seed1", "seed1 (2)"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "absent"], "absent: no such folder"),
        (["."], "not the folder of a training run"),
        (["run", "--output", "run/config.json"], "must be a file that ends in .html"),
        (["run", "--output", "run/report.html"], "is a run's own report"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    run_folder(tmp_path / "run", [0.5])
    assert run_command("compare", words) == 1
    assert message in capsys.readouterr().err
