"""A run with --compile whose compiler is replaced by one that is right, wrong or broken."""

import logging

import pytest
import torch

from openfold.execution import compiling
from openfold.model.model import AlphaFold
from openfold.training import example_data, plan_run, train
from tests.support import micro_config, randomize_
from tests.training.jobs import SETTINGS

pytestmark = pytest.mark.slow


def right(function):
    return function


def with_a_wrong_gradient(function):
    def run(*arguments):
        found = function(*arguments)
        if function.__name__ == "_measure":
            found["loss"] = found["loss"] + 0.1 * (found["loss"] - found["loss"].detach())
        return found

    return run


def broken_in_backward(function):
    def run(*arguments):
        found = function(*arguments)
        if function.__name__ == "_measure":
            found["loss"].register_hook(lambda gradient: 1 / 0)
        return found

    return run


def losses(folder, compiler, monkeypatch):
    monkeypatch.setattr(compiling, "_compiled", lambda function, cuda_graphs: compiler(function))
    monkeypatch.setattr("openfold.training.compile_check.CHECKED_STEPS", 2)
    settings = SETTINGS | {
        "globals.precision": "32",
        "globals.compile": True,
        "globals.cuda_graphs": True,
    }
    options = {"max_steps": 3, "seed": 0, "log_every_n_steps": 1, "accumulate_grad_batches": 2}
    plan = plan_run(example_data().train, folder, preset="tiny", settings=settings, **options)
    rows = train(plan, model=lambda config: randomize_(AlphaFold(config))).metrics
    return [(row["train/loss"], row["train/grad_norm"]) for row in rows if "train/loss" in row]


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        (right, "compiled steps agree with eager ones"),
        (with_a_wrong_gradient, "its gradient is off by 0.1 of its size"),
        (broken_in_backward, "it raises ZeroDivisionError"),
    ],
)
def test_the_run_is_the_eager_one_whatever_the_compiler_does(
    compiler, message, tmp_path, monkeypatch, caplog
):
    with caplog.at_level(logging.INFO):
        found = losses(tmp_path / "checked", compiler, monkeypatch)
    assert message in caplog.text
    assert ("goes on without --compile" in caplog.text) == (compiler is not right)
    monkeypatch.setattr("openfold.training.module.CompileCheck.before_step", lambda *_: None)
    assert found == losses(tmp_path / "unchecked", right, monkeypatch) and len(found) == 3


def test_a_part_that_the_compiler_refuses_runs_uncompiled(monkeypatch):
    def refusing(graph, inputs):
        raise RuntimeError("no C++ compiler")

    said = []
    monkeypatch.setattr(compiling, "_compiled", lambda f, _: torch.compile(f, backend=refusing))
    monkeypatch.setattr(compiling, "_failed", set())
    monkeypatch.setattr(compiling, "say_once", said.append)
    model = AlphaFold(micro_config(overrides={"globals.compile": True}))
    run = compiling.as_policy_says(lambda x: x.sin() + 1, model.policy, model)
    assert [run(torch.zeros(2)).tolist() for _ in range(2)] == [[1, 1], [1, 1]]
    assert len(said) == 1 and "runs uncompiled" in said[0] and "no C++ compiler" in said[0]
