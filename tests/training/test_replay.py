"""A run that only meets NaNs stops cleanly, and replay finds where they come from."""

import os
import subprocess
import sys

import pytest
import torch

from openfold.cli.main import run_command
from openfold.model.model import AlphaFold
from openfold.training.module import AlphaFoldModule
from openfold.training.objective import Objective
from openfold.training.storage.replay import find_first_nonfinite
from tests.support import REPOSITORY, micro_config, randomize_
from tests.training.jobs import SETTINGS, TIMEOUT, Run, command, learned_state
from tests.training.plain_loop import global_batches

LAYER = "evoformer.blocks.0.pair_stack.pair_transition"


@pytest.mark.slow
def test_a_run_of_skipped_steps_stops_with_the_last_good_checkpoint(tmp_path, monkeypatch, capsys):
    training_step = AlphaFoldModule.training_step

    def diverge_at_step_3(module, *arguments):
        if module.progress.step == 2:
            for parameter in module.model.get_submodule(LAYER).parameters():
                parameter.data.fill_(1e30)
        training_step(module, *arguments)

    monkeypatch.setattr(AlphaFoldModule, "training_step", diverge_at_step_3)
    settings = {"guard.max_consecutive_skips": 4, "guard.saved_batches": 2}
    run = Run(tmp_path / "run")
    flags = ["--checkpoint_every_n_steps", 1]
    assert run_command("train", command(run.folder, *flags, settings=settings)) == 1
    assert "Stopped at step 6, after 4 non-finite steps in a row" in capsys.readouterr().err
    assert run.checkpoint()["global_step"] == 2
    assert max(t.abs().max() for t in learned_state(run.checkpoint())["weights"].values()) < 100
    assert run.steps_with("train/loss") == [1, 2]
    assert sorted(os.listdir(run.folder / "nonfinite")) == ["step_00000005", "step_00000006"]

    script = [sys.executable, REPOSITORY / "scripts/replay_batch.py", run.folder]
    said = subprocess.run(script, capture_output=True, text=True, timeout=TIMEOUT, check=True)
    assert f"the first output that is not finite is that of {LAYER} " in said.stdout


@pytest.fixture
def objective_and_batch():
    config = micro_config(overrides=SETTINGS)
    return Objective(randomize_(AlphaFold(config)), config), global_batches(config, 0, 1)[0]


def test_replay_names_the_module_whose_gradient_is_not_finite(objective_and_batch, monkeypatch):
    objective, batch = objective_and_batch
    assert find_first_nonfinite(objective, batch, 1.0) is None
    layer = objective.model.get_submodule(LAYER)
    forward = layer.forward

    def with_a_root_of_zero(*inputs, **named):
        output = forward(*inputs, **named)
        return output + (0 * output).sqrt()

    monkeypatch.setattr(layer, "forward", with_a_root_of_zero)
    assert find_first_nonfinite(objective, batch, 1.0).endswith(f"from {LAYER} (SqrtBackward0)")


def test_replay_names_a_bad_input(objective_and_batch):
    objective, batch = objective_and_batch
    batch["all_atom_positions"][0, 0] = torch.nan
    assert "all_atom_positions" in find_first_nonfinite(objective, batch, 1.0)


def test_replay_of_a_folder_with_nothing_saved(tmp_path, capsys):
    assert run_command("replay", [str(tmp_path)]) == 1
    assert "holds no skipped step" in capsys.readouterr().err
