"""timings.json stays a JSON object, though only one line of it is written for a target."""

import json
import os

import pytest

from openfold.inference.outputs import record_timings
from openfold.inference.timings import TimingsFile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "timings.json"


def pairs(path):
    """With any name that is there twice."""
    return [(k, dict(v)) for k, v in json.loads(path.read_text(), object_pairs_hook=list)]


def test_a_target_costs_one_line_however_many_there_are(path, monkeypatch):
    expected = {f"old{n}": {"inference": n} for n in range(300)}
    path.write_text(json.dumps(expected, indent=2))
    written, inodes, pwrite = [], set(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *a: written.append(len(a[1])) or pwrite(*a))
    for name in ("a", 'é "b"\n', "old7", "a", "c"):
        expected[name] = {"inference": 1.25, "relaxation": len(written)}
        record_timings(path.parent, name, expected[name])
        assert pairs(path) == list(expected.items())
        inodes.add(path.stat().st_ino)
    assert len(inodes) == 1 and len(written) == 4 and max(written) < 120


def test_two_jobs_and_a_line_that_outgrows_its_place_lose_nothing(path):
    first, second, long = TimingsFile(path), TimingsFile(path), {"x" * 99: 1}
    for file, name, seconds in [(first, "a", {}), (second, "b", {}), (first, "c", {})]:
        file.record(name, seconds)
    first.record("b", long)
    assert pairs(path) == [("a", {}), ("b", long), ("c", {})]


def test_a_file_that_a_kill_cut_short_keeps_its_whole_lines(path):
    for name in "abc":
        record_timings(path.parent, name, {"inference": 1})
    os.truncate(path, path.read_text().index('"c"') + 9)
    record_timings(path.parent, "d", {"inference": 2})
    assert list(dict(pairs(path))) == ["a", "b", "d"]
