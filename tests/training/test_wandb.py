"""Which W&B run a job logs to. The library is a stand-in."""

import sys
from types import SimpleNamespace

import pytest
from pytorch_lightning.loggers import CSVLogger

from openfold.training.planning import plan
from openfold.training.storage import journal
from tests.training.jobs import train


@pytest.mark.slow
def test_a_resumed_run_goes_on_in_its_wandb_run_and_a_branch_does_not(tmp_path, monkeypatch):
    finished = []

    class Logger(CSVLogger):
        def __init__(self, id, **_):
            super().__init__(tmp_path / "logs")
            self.experiment.finish = lambda exit_code: finished.append((id, exit_code))

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(Error=OSError))
    monkeypatch.setattr(plan, "_require_package", lambda *_: None)
    monkeypatch.setattr(journal, "WandbLogger", Logger)
    flags = ["--wandb", "--max_steps", 0, "--resume_from_ckpt"]
    for _ in range(2):
        train(tmp_path / "run", *flags, "auto")
    train(tmp_path / "branch", *flags, tmp_path / "run/checkpoints/last.ckpt")
    train(tmp_path / "run", *flags, "auto", "--wandb_id", "mine")
    first, resumed, branch, named = finished
    assert first == resumed != branch and named == ("mine", 0)
