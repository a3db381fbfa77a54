"""metrics.jsonl is written and read at its end only."""

import json
import os

import pytest

from openfold.reports import history
from openfold.training.storage.run_folder import MetricsFile, read_rows
from tests.training.faults import files_up_to


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps({"step": n, "a": n}) + "\n" for n in range(1, 301)))
    return path


def test_a_resume_and_a_row_leave_the_earlier_rows_in_place(path, monkeypatch):
    rows, inode, written, pwrite = read_rows(path), path.stat().st_ino, [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *a: written.append(len(a[1])) or pwrite(*a))
    file = MetricsFile(path, resumed_step=200)
    file.write(200, {"b": 1})
    file.write(201, {"a": 2, "c": float("nan")})
    file.write(201, {"b": 3})
    expected = [*rows[:199], rows[199] | {"b": 1}, {"step": 201, "a": 2, "b": 3}]
    assert list(map(json.loads, path.read_text().splitlines())) == expected
    assert path.stat().st_ino == inode and sum(written) < 100


@pytest.mark.parametrize(("cut", "last"), [(1, 300), (5, 299)])
def test_a_line_that_a_kill_cut_short_spoils_no_other(path, cut, last):
    os.truncate(path, path.stat().st_size - cut)
    MetricsFile(path, resumed_step=300).write(301, {"a": 1})
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()[-2:]] == [last, 301]


def test_a_full_disk_leaves_the_file_as_it_was(path):
    file, before = MetricsFile(path, resumed_step=300), path.read_bytes()
    with files_up_to(len(before) + 3), pytest.raises(OSError, match="too large"):
        file.write(300, {"b": 1})
    assert path.read_bytes() == before


def test_the_report_parses_only_new_rows(path, monkeypatch):
    file, growing = MetricsFile(path, resumed_step=300), history.GrowingHistory(path)
    growing.read()
    parsed, parse = [], history._parse
    monkeypatch.setattr(history, "_parse", lambda line: parsed.append(line) or parse(line))
    file.write(300, {"b": 7})
    file.write(301, {"a": 301})
    series = growing.read()
    assert series["a"].values.tolist() == list(range(1, 302))
    assert series["b"].steps.tolist() == [300]
    assert len(list(filter(None, parsed))) == 2

    path.unlink()
    file.write(302, {"a": 302})
    assert growing.read()["a"].steps[-2:].tolist() == [300, 302]
