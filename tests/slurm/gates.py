"""train_openfold.py for a job that a test steers: it waits before each step that has a gate."""

import os
import sys
import time
from pathlib import Path

from openfold.cli.main import run_command
from openfold.training.module import AlphaFoldModule


def main():
    training_step = AlphaFoldModule.training_step

    def gated(module, *arguments):
        """`RUN.gate3` opens when it goes or a signal comes. `RUN.hang3` ignores signals."""
        run, step = module.options.output_dir, module.progress.step + 1
        gate, hang = (Path(f"{run}.{kind}{step}") for kind in ("gate", "hang"))
        Path(f"{run}.at{step}.{module.ranks.rank}").write_text(f"{os.getpid()}\n")
        while hang.exists() or (gate.exists() and not module.stop_request.signal):
            time.sleep(0.2)
        return training_step(module, *arguments)

    AlphaFoldModule.training_step = gated
    sys.exit(run_command("train"))
