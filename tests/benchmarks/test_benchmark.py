"""That the benchmarks run and count rightly. Nothing here depends on how long anything takes."""

import json
from dataclasses import replace

import pytest

from openfold.benchmarks import worker, workloads
from openfold.benchmarks.case import PEER, Case
from openfold.cli.main import run_command
from openfold.errors import InputError

SMALL = Case("stack", residues=8, rows=4, blocks=1, precision="32", device="cpu", threads=1)


@pytest.mark.slow
def test_a_run_gives_a_table_and_json(tmp_path, capsys):
    path = tmp_path / "results.json"
    flags = "stack --residues 8 --rows 4 --blocks 1 --repeats 3 --device cpu --json"
    assert run_command("benchmark", [*flags.split(), str(path)]) == 0

    row = json.loads(path.read_text())["benchmarks"]["stack"][0]
    assert (row["name"], row["residues"], row["rows"], row["blocks"]) == ("openfold", 8, 4, 1)
    assert row["seconds"] == sorted(row["all_seconds"])[1]
    assert row["peak_bytes"] > 4 * 1_800_000  # the block's gradients
    assert f"{row['aten_calls']:,}" in capsys.readouterr().out


@pytest.mark.slow
def test_useful_work_leaves_out_recomputation():
    block = replace(SMALL, work="block", residues=128, rows=128)
    assert worker.useful_flops(block) == pytest.approx(214e9, rel=0.01)
    assert worker.useful_flops(replace(block, work="stack")) == worker.useful_flops(block)


def test_a_peer_that_cannot_be_imported_comes_with_advice(monkeypatch):
    monkeypatch.setitem(workloads.sys.modules, "openfold3.core.model.latent.evoformer", None)
    with pytest.raises(InputError, match=r"pip install .*openfold3.*--peer DIR"):
        workloads.build(replace(SMALL, implementation=PEER))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["stak"], "Choose from block, stack"),
        (["--peer", "no such folder"], "pip install"),
        (["--json", "stack"], "takes a file name"),
        (["data", "--data_scale", "1e9"], "at most 100"),
        (["--residues", "8", "1000000"], "limit of 100,000"),
    ],
)
def test_bad_arguments_are_explained(capsys, arguments, advice):
    assert run_command("benchmark", arguments) == 1
    assert advice in capsys.readouterr().err
