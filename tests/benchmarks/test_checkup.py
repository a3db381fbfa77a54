"""`openfold doctor --full`, at small sizes."""

import json
import logging
import os
import time
from functools import partial

import pytest
import torch

from openfold.benchmarks.case import Case
from openfold.benchmarks.checkup import run, speed
from openfold.benchmarks.checkup.processes import LATE, run_parts
from openfold.cli.main import run_command
from openfold.ops.portable import products

EXACT = {"losses": dict.fromkeys(range(1, 11), 40.0)}


@pytest.mark.slow
def test_the_full_check_prints_and_writes_what_it_finds(tmp_path, monkeypatch, capsys):
    def in_this_process(parts, *_):
        try:
            return {name: part() for name, part in parts.items()}
        finally:
            logging.disable(logging.NOTSET)

    monkeypatch.setattr(run, "run_parts", in_this_process)
    monkeypatch.setattr(run, "STEPS", 3)
    monkeypatch.setattr(run, "SIZES", dict.fromkeys(run.SIZES, (16, 4)))
    monkeypatch.setattr(run, "COMPUTE_DTYPES", ["32", "bf16"])
    assert run_command("doctor", ["--full", "--json", str(tmp_path / "report.json")]) == 0
    report, text = json.loads((tmp_path / "report.json").read_text()), capsys.readouterr().out
    parts = report["parts"]
    assert report["sound"] and report["format_version"] == 1
    assert parts["training in bf16"]["losses"] != parts["training in 32"]["losses"]
    assert parts["memory plan, all kept"]["peak_bytes"] > 0
    assert len({row["op"] for row in parts["speed"]["rows"]}) == 11
    assert f"--set globals.backend={parts['speed']['fastest']['backend']}" in text


@pytest.mark.slow
def test_a_part_that_raises_dies_or_is_late_spoils_no_other():
    parts = {"raises": partial(int, "x"), "dies": partial(os._exit, 3), "sound": partial(dict, a=1)}
    found = run_parts(parts, 2, 1, time.monotonic() + 300)
    assert found["raises"]["fault"].startswith("ValueError") and found["sound"] == {"a": 1}
    assert found["dies"] == {"fault": "its process died with status 3"}
    sleepers = dict.fromkeys("ab", partial(time.sleep, 600))
    assert run_parts(sleepers, 1, 1, time.monotonic() + 1) == {k: {"fault": LATE} for k in "ab"}


@pytest.mark.parametrize(
    ("losses", "fault"),
    [
        (dict.fromkeys(range(3, 11), 41.0), None),
        (dict.fromkeys(range(1, 11), 43.0), "+7.5% from fp32's"),
        (dict.fromkeys(range(7, 11), 40.0), "6 of 10 steps were not finite"),
    ],
)
def test_training_is_judged_by_fp32(losses, fault):
    found = run.judge_training({"losses": losses}, EXACT, 10)
    assert fault in found["fault"] if fault else "fault" not in found


def test_an_op_that_is_wrong_only_at_full_size_fails(monkeypatch):
    right = products.triangle_product
    backends = speed.registry.BACKENDS["triangle_product"]
    wrong = lambda a, b, outgoing: right(a, b, outgoing) * (2 if a.shape[-1] > 8 else 1)  # noqa: E731
    monkeypatch.setitem(backends, "portable", speed.replace(backends["portable"], run=wrong))
    case = Case("step", 12, 4, 1, "bf16", "cpu", 1)
    rows = speed._op_rows(case, torch.randn(1, 12, 12, 16), torch.ones(1, 12, 12))
    assert [row["op"] for row in rows if "fault" in row] == ["triangle_product"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--json", "report.json"], "belong to --full"),
        (["--full", "--minutes", "nan"], "--minutes is nan"),
        (["--full", "--json", os.devnull + "/report.json"], os.devnull),
    ],
)
def test_bad_flags_are_refused_at_once(flags, cause, capsys):
    assert run_command("doctor", flags) != 0
    assert cause in capsys.readouterr().err
