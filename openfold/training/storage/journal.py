"""What a run tells its user: metrics.jsonl, optional loggers, progress, summary and report."""

import logging
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger
from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

from openfold.errors import InputError
from openfold.model.evoformer import EvoformerStack
from openfold.notices import TIMED
from openfold.reports.history import GrowingHistory
from openfold.reports.run_page import write_run_report
from openfold.reports.standing import SUMMARY_NAME, Standing, write_standing
from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.training.planning.options import RunOptions
from openfold.training.ranks.pace import Paces
from openfold.training.selection.best_model import BestModel
from openfold.training.selection.verdict import standing_of
from openfold.training.storage.run_folder import MetricsFile, RunFolder
from openfold.training.storage.weight_files import WeightFiles
from openfold.training.storage.writing import dispensable
from openfold.training.validation import Validator

log = logging.getLogger(__name__)

REPORT_EVERY_SECONDS = 120.0


class Journal(StepCallback):
    """Every rank keeps the means; the first one writes them."""

    def __init__(
        self,
        folder: RunFolder,
        module: AlphaFoldModule,
        validator: Validator,
        loggers: Sequence[Logger] = (),
        best: BestModel | None = None,
    ) -> None:
        self._folder, self._module, self._validator = folder, module, validator
        self._best = best or BestModel(folder, module, WeightFiles(module, {}))
        self._status = "running"
        self._first_step_ended: tuple[int, float] | None = None
        self._writes = module.ranks.is_first
        self._file = MetricsFile(folder.metrics, module.progress.step) if self._writes else None
        self._history = GrowingHistory(folder.metrics)
        run_id = self._best.files.run_id
        self._own_loggers = _optional_loggers(module.options, run_id) if self._writes else []
        self.loggers = [*loggers, *self._own_loggers]
        self._paces = Paces(module.ranks.hosts)
        self._bar: tqdm | None = None
        self._next_report = self._next_summary = time.monotonic() + REPORT_EVERY_SECONDS
        self._steps, self._seconds, self._wait_seconds = 0, 0.0, 0.0

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        """A bar on a terminal. A log file gets a line for each logged step instead."""
        with tqdm(
            total=self._module.last_step,
            initial=self._module.progress.step,
            unit="step",
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]",
            dynamic_ncols=True,
            disable=None if self._writes else True,
        ) as bar:
            self._bar = None if bar.disable else bar
            if self._bar is None:
                yield
            else:
                with redirect_stderr(DummyTqdmFile(bar.fp)):  # notices go above the bar
                    yield

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        self._first_step_ended = self._first_step_ended or (module.progress.step, time.monotonic())
        self._steps += 1
        self._seconds += result.seconds
        self._wait_seconds += result.verdict.data_wait_seconds
        self._paces.add(result.verdict.own_seconds)
        if self._bar is not None:
            summary = _summary(module.since_last_log.means(), self._seconds / self._steps)
            self._bar.set_postfix_str(summary, refresh=False)
            self._bar.update()
        due = module.progress.step % module.options.log_every_n_steps == 0
        if due or module.at_epoch_end or module.is_over:
            self._log_training(module, result)
            if time.monotonic() >= self._next_report and not module.is_over:
                self.refresh_report()
        if time.monotonic() >= self._next_summary:  # a run that is silent for long looks dead
            self.write_summary()

    def _log_training(self, module: AlphaFoldModule, result: StepResult) -> None:
        progress, means = module.progress, module.since_last_log.take_means()
        slowest = self._paces.take_slowest()
        if self._writes and self._bar is None:
            summary = _summary(means, self._seconds / self._steps) + (slowest and f"; {slowest}")
            log.info("Step %d/%d: %s", progress.step, module.last_step, summary, extra=TIMED)
        means |= {
            "learning_rate": result.learning_rate,
            "loss_scale": result.loss_scale,
            "skipped_steps": progress.step - progress.updates,
            "skipped_chains": progress.skipped_chains,
            "samples_per_second": self._steps * module.global_batch_size / self._seconds,
            "data_wait_share": min(1.0, self._wait_seconds / self._seconds),
            "peak_memory_bytes": result.verdict.peak_memory_bytes,
        }
        row = {f"train/{name}": value for name, value in means.items()}
        if module.at_epoch_end:
            row |= {f"epoch/{k}": v for k, v in module.this_epoch.take_means().items()}
        self.write(row)
        self._steps, self._seconds, self._wait_seconds = 0, 0.0, 0.0

    def write(self, metrics: Mapping[str, float]) -> None:
        if self._file is None:
            return
        step = self._module.progress.step
        with dispensable(self._file.path):
            self._file.write(step, metrics)
        for logger in self.loggers:
            with dispensable(_log_of(logger)):
                logger.log_metrics(dict(metrics), step)
                logger.save()

    def standing(self) -> Standing:
        """Whole only on the first rank."""
        left = self._seconds_left() if self._status == "running" else None
        validates = self._validator.loader is not None
        return standing_of(self._module, self._best, self._status, left, validates)

    def _seconds_left(self) -> float | None:
        """At this job's pace, validations included, after its first step, which is slow."""
        step = self._module.progress.step
        first, since = self._first_step_ended or (step, 0.0)
        if step == first:
            return None
        return (time.monotonic() - since) / (step - first) * (self._module.last_step - step)

    def write_summary(self) -> None:
        if self._writes:
            with dispensable(self._folder.root / SUMMARY_NAME):
                write_standing(self._folder.root, self.standing())
        self._next_summary = time.monotonic() + REPORT_EVERY_SECONDS

    def conclude(self, status: str) -> None:
        """It asks nothing of the other ranks, which may be gone."""
        self._status = status
        self._best.write_what_is_owed()
        self.refresh_report()

    def refresh_report(self) -> None:
        if not self._writes:
            return
        self.write_summary()
        result, validator = self._module.result, self._validator
        is_leaving = self._module.stop_signal or self._status == "failed"
        if validator.loader is None and result is not None and not is_leaving:
            validator.score(result.data.micro_batches[0], show=True)
        shown = vars(validator.showcase) if validator.showcase else {}
        with dispensable(self._folder.root / "report.html"):
            history = self._history.read()
            write_run_report(self._folder.root, **shown, history=history, chains=validator.chains)
        self._next_report = time.monotonic() + REPORT_EVERY_SECONDS

    def close(self) -> None:
        for logger in self.loggers:
            with dispensable(_log_of(logger)):
                logger.finalize("success")
        for logger in self._own_loggers:
            if isinstance(logger, WandbLogger):  # its upload at exit would come after a requeue
                with dispensable(_log_of(logger)):
                    logger.experiment.finish(exit_code=int(self._status == "failed"))


def _log_of(logger: Logger) -> str:
    return f"the files of {type(logger).__name__} in {logger.save_dir or 'its folder'}"


class FirstStepDtypes(StepCallback):
    """Says which dtypes the first step really used, whatever the settings claim."""

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._activations: set[Any] = set()
        self._gradients: set[Any] = set()
        self._hooks = [
            *(
                part.register_forward_hook(
                    lambda _module, _inputs, out: self._activations.update(t.dtype for t in out[:2])
                )
                for part in module.model.modules()
                if isinstance(part, EvoformerStack)
            ),
            *(
                parameter.register_hook(
                    lambda grad: self._gradients.add(getattr(grad, "dtype", ""))
                )
                for parameter in module.strategy.parameters.values()
            ),
        ]

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        if not self._hooks:
            return
        while self._hooks:
            self._hooks.pop().remove()
        observed = (
            {p.dtype for p in module.model.parameters()},
            self._activations,
            self._gradients,
        )
        names = (
            " and ".join(sorted(str(d).removeprefix("torch.") for d in s if d)) for s in observed
        )
        log.info("Observed in the first step: parameters %s, activations %s, gradients %s.", *names)


def _summary(means: Mapping[str, float], seconds_per_step: float) -> str:
    labels = {"loss": "loss", "lddt_ca": "lDDT-Cα"}
    shown = [f"{label} {means[name]:.3f}" for name, label in labels.items() if name in means]
    return ", ".join([*(shown or ["skipped"]), f"{seconds_per_step:.2f} s/step"])


def _optional_loggers(options: RunOptions, run_id: str | None) -> list[Logger]:
    loggers: list[Logger] = []
    if options.tensorboard:
        loggers.append(TensorBoardLogger(options.output_dir, name="tensorboard", version=""))
    if options.wandb:
        loggers.append(_start_wandb(options, run_id))
    return loggers


def _start_wandb(options: RunOptions, run_id: str | None) -> WandbLogger:
    import wandb

    # A branch from a checkpoint shares its parent's id, but not its folder.
    own_id = uuid.uuid5(uuid.NAMESPACE_URL, f"{options.output_dir.resolve().as_uri()}#{run_id}").hex
    logger = WandbLogger(
        name=options.experiment_name,
        save_dir=options.output_dir,
        id=options.wandb_id or os.environ.get("WANDB_RUN_ID") or own_id,
        project=options.wandb_project or "openfold",
        entity=options.wandb_entity,
    )
    try:
        _ = logger.experiment  # signs in now, and not at the first logged step
    except wandb.Error as error:
        raise InputError(f"--wandb: {error} (WANDB_MODE=offline needs no account.)") from error
    return logger
