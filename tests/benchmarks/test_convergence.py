import itertools

import pytest

from openfold.benchmarks.convergence.run import summarize
from openfold.benchmarks.convergence.trial import Trial, run_trial
from openfold.cli.main import run_command
from openfold.data.sources import DataSource
from tests.data.sample_files import SEQUENCE, pdb, write
from tests.support import MICRO_OVERRIDES


def test_a_miss_counts_as_slower_than_any_hit():
    def trials(*steps):
        return [Trial(n, seconds=(n or 1) / 10) for n in steps]

    found = {"a": trials(400, None, 200), "b": trials(100, 90, 300), "c": trials(None, 10, None)}
    a, b, c = summarize(found)
    assert (a["steps"], a["seconds"], a["reached"]) == (400, 40, "2 of 3")
    assert (b["steps_ratio"], b["seconds_ratio"]) == (0.25, 0.25)
    assert (c["steps"], c["seconds"], "steps_ratio" in c) == (None, None, False)


def test_the_recipes_take_turns_with_each_seed(monkeypatch, capsys):
    calls = []

    def trial(source, chain, settings, *, seed, **_):
        calls.append((chain, seed, settings.get("optimizer.name")))
        return Trial(100 if "optimizer.name" in settings else 400, seconds=1.0)

    monkeypatch.setattr("openfold.benchmarks.convergence.run.run_trial", trial)
    words = "convergence --chains a b --seeds 2 --recipes quick_muon"
    assert run_command("benchmark", words.split()) == 0
    assert calls == list(itertools.product("ab", (0, 1), (None, "muon")))
    assert " ".join(capsys.readouterr().out.split()).endswith("quick_muon 2 of 2 100 1 0.25 1.00")


@pytest.mark.parametrize(("target", "steps"), [(0.01, 10), (1, None)])
def test_a_trial_ends_at_its_target_or_its_last_step(target, steps, tmp_path):
    write(tmp_path / "1abc.pdb", pdb({"A": SEQUENCE[:8]}))
    source, last = DataSource("train", tmp_path, None), 20 if steps else 10
    trial = run_trial(source, "1abc_A", MICRO_OVERRIDES, seed=0, target=target, max_steps=last)
    assert (trial.steps, len(trial.curve)) == (steps, 1)
    assert trial.seconds > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("block --seeds 2", "--seeds is for 'openfold benchmark convergence'"),
        ("convergence --structures .", "--structures needs --chains"),
        ("convergence --target 80", "--target is 80"),
        ("convergence --recipes fast", "Unknown recipe 'fast'. Choose from quick_muon"),
        ("convergence --chains 2hhb", "takes one chain"),
    ],
)
def test_a_bad_task_is_refused(words, message, capsys):
    assert run_command("benchmark", words.split()) == 1
    assert message in capsys.readouterr().err
