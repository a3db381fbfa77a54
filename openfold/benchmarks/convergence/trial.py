"""One training run on one chain, until the averaged weights predict it well enough."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from ml_collections import ConfigDict

from openfold.data.expand import expand
from openfold.data.loading.chain_set import ChainSet
from openfold.data.loading.loaders import validation_loader
from openfold.data.sources import DataSource
from openfold.errors import InputError
from openfold.training.objective import Objective
from openfold.training.planning.plan import plan_run
from openfold.training.trainer import train

CHECK_EVERY = 10  # steps
_FOR_ALL = {"data.train.crop": False, "data.data_module.data_loaders.num_workers": 0}


@dataclass
class Trial:
    """`steps` is None if the target was not reached. The times leave out start-up and checks."""

    steps: int | None = None
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    curve: list[float] = field(default_factory=list)  # lDDT-Cα at each check


class _Watch(pl.Callback):
    """Scores the chain as validation would, without a validation's checkpoints and report."""

    def __init__(self, source: DataSource, config: ConfigDict, target: float) -> None:
        chains = ChainSet(replace(source, kind="validation"), config)
        with closing(validation_loader(chains, config)) as loader:
            batches = list(loader)
        if len(batches) != 1:
            raise InputError(f"A trial takes one chain, and this name stands for {len(batches)}.")
        self._sample, self._target = batches[0], target
        self.trial = Trial()

    def on_train_batch_start(self, *_: Any) -> None:
        self._began = time.process_time()

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        self.trial.cpu_seconds += time.process_time() - self._began
        self.trial.seconds += module.result.seconds
        if module.progress.step % CHECK_EVERY == 0:
            self.trial.curve.append(self._lddt(module))
            if self.trial.curve[-1] >= self._target:
                self.trial.steps, trainer.should_stop = module.progress.step, True

    @torch.no_grad()
    def _lddt(self, module: Any) -> float:
        model = module.average.model
        batch = expand(self._sample.to(module.ranks.device), module.config)
        values, _ = Objective(model, module.config).score(model(batch), batch, superpose=False)
        return float(values["lddt_ca"][0])


def run_trial(
    source: DataSource,
    chain: str,
    settings: Mapping[str, Any],
    *,
    seed: int,
    target: float,
    max_steps: int,
    preset: str = "tiny",
    accelerator: str = "auto",
    **additions: Any,
) -> Trial:
    """`additions` go to `train`."""
    with tempfile.TemporaryDirectory() as scratch:
        (listed := Path(scratch, "chain.txt")).write_text(f"{chain}\n", encoding="utf-8")
        source = replace(source, filter_path=listed)
        plan = plan_run(
            source,
            Path(scratch, "run"),
            preset=preset,
            settings=_FOR_ALL | dict(settings),
            accelerator=accelerator,
            devices=1,
            launcher="local",
            seed=seed,
            max_steps=max_steps,
        )
        watch = _Watch(source, plan.config, target)
        if train(plan, callbacks=[watch], **additions).status:
            raise KeyboardInterrupt  # the trainer has taken the signal
    return watch.trial
