"""What a run tells its user: metrics.jsonl, optional loggers, the progress bar and the report."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger
from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

from openfold.errors import InputError
from openfold.model.evoformer import EvoformerStack
from openfold.reports.run_page import write_run_report
from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.training.planning.options import RunOptions
from openfold.training.storage.run_folder import MetricsFile, RunFolder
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
    ) -> None:
        self._folder, self._module, self._validator = folder, module, validator
        self._writes = module.ranks.is_first
        self._file = MetricsFile(folder.metrics, module.progress.step) if self._writes else None
        self.loggers = [*loggers, *(_optional_loggers(module.options) if self._writes else [])]
        self._bar: tqdm | None = None
        self._next_report = time.monotonic() + REPORT_EVERY_SECONDS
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
        self._steps += 1
        self._seconds += result.seconds
        self._wait_seconds += result.verdict.data_wait_seconds
        if self._bar is not None:
            summary = _summary(module.since_last_log.means(), self._seconds / self._steps)
            self._bar.set_postfix_str(summary, refresh=False)
            self._bar.update()
        due = module.progress.step % module.options.log_every_n_steps == 0
        if due or module.at_epoch_end or module.is_over:
            self._log_training(module, result)
            if time.monotonic() >= self._next_report and not module.is_over:
                self.refresh_report()

    def _log_training(self, module: AlphaFoldModule, result: StepResult) -> None:
        progress, means = module.progress, module.since_last_log.take_means()
        if self._writes and self._bar is None:
            summary = _summary(means, self._seconds / self._steps)
            log.info("Step %d/%d: %s", progress.step, module.last_step, summary)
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
        try:
            self._file.write(step, metrics)
        except OSError as error:  # a full disk may have room again before the next checkpoint
            log.warning("Cannot write %s: %s.", self._file.path, error.strerror)
        for logger in self.loggers:
            logger.log_metrics(dict(metrics), step)
            logger.save()

    def refresh_report(self) -> None:
        if not self._writes:
            return
        result, validator = self._module.result, self._validator
        if validator.loader is None and result is not None and not self._module.stop_signal:
            validator.score(result.data.micro_batches[0], show=True)
        try:
            write_run_report(
                self._folder.root, **(vars(validator.showcase) if validator.showcase else {})
            )
        except OSError as error:
            log.warning("Cannot write the report in %s: %s.", self._folder.root, error.strerror)
        self._next_report = time.monotonic() + REPORT_EVERY_SECONDS

    def close(self) -> None:
        for logger in self.loggers:
            logger.finalize("success")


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


def _optional_loggers(options: RunOptions) -> list[Logger]:
    loggers: list[Logger] = []
    if options.tensorboard:
        loggers.append(TensorBoardLogger(options.output_dir, name="tensorboard", version=""))
    if options.wandb:
        loggers.append(_start_wandb(options))
    return loggers


def _start_wandb(options: RunOptions) -> WandbLogger:
    import wandb

    logger = WandbLogger(
        name=options.experiment_name,
        save_dir=options.output_dir,
        id=options.wandb_id,
        project=options.wandb_project or "openfold",
        entity=options.wandb_entity,
    )
    try:
        _ = logger.experiment  # signs in now, and not at the first logged step
    except wandb.Error as error:
        raise InputError(f"--wandb: {error} (WANDB_MODE=offline needs no account.)") from error
    return logger
