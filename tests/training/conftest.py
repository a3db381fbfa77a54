import os
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def start_weights(tmp_path_factory):
    """The micro network with no zeros in it, so that every layer has a gradient."""
    from openfold.model.model import AlphaFold
    from openfold.weights.saving import save_weights
    from tests.support import micro_config, randomize_
    from tests.training.jobs import SETTINGS

    config = micro_config(overrides=SETTINGS)
    path = tmp_path_factory.mktemp("start") / "start.safetensors"
    save_weights(randomize_(AlphaFold(config)).state_dict(), config, path)
    return path


@pytest.fixture(scope="session")
def from_start(start_weights):
    return ["--resume_from_ckpt", start_weights, "--resume_model_weights_only"]


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """A stand-in. It shows the state that it is given, and notes which jobs it requeues."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "scontrol").write_text(
        '#!/bin/bash\ncd "$(dirname "$0")"\n'
        'if [[ $1 == requeue ]]; then echo "$2" >> requeued; else cat state; fi\n'
    )
    (folder / "scontrol").chmod(0o755)
    (folder / "requeued").touch()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def answer(state, reason="None"):
        (folder / "state").write_text(f"JobId=42\n   JobState={state} Reason={reason}\n")

    answer("RUNNING")
    return SimpleNamespace(
        answer=answer, requeued=lambda: (folder / "requeued").read_text().split()
    )
