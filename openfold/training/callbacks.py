"""Validation between steps, the same on every rank, and what follows from its result."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pytorch_lightning as pl

from openfold.data.collate import CompactBatch
from openfold.training.checkpointing import Checkpointing
from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.training.ranks.signals import StopRequest
from openfold.training.selection.metric import Metric
from openfold.training.selection.scores import Result
from openfold.training.storage.journal import Journal
from openfold.training.storage.weight_files import Weights
from openfold.training.validation import Validator

log = logging.getLogger(__name__)


class ValidationCutShort(Exception):
    """Leaves Lightning's loop before a callback looks for metrics that never came."""


class _Batches:
    """The validation set for Lightning. It ends early on a signal or an error."""

    def __init__(self, validator: Validator, stop_request: StopRequest) -> None:
        self._validator, self._stop_request = validator, stop_request

    def __len__(self) -> int:
        return len(self._validator.loader or ())

    def __iter__(self) -> Iterator[CompactBatch]:
        return self._validator.batches(lambda: bool(self._stop_request.signal))


class Validation(StepCallback):
    """Validates on schedule, keeps the best weights and counts toward early stopping."""

    def __init__(self, validator: Validator, journal: Journal, saver: Checkpointing) -> None:
        self._validator, self._journal, self._saver = validator, journal, saver
        self._best = saver.best

    def before_training(self, module: AlphaFoldModule) -> None:
        if not self._best.choose_among_earlier(partial(self._validate_earlier, module)):
            return
        batches = module.options.num_sanity_val_steps
        if module.progress.step > 0:
            self._validate_if_due(module)  # a signal may have come first
        elif batches < 0 or self._best.files.from_weights or module.last_step == 0:
            if metrics := self._measure(module):
                self._record(module, metrics)
        elif batches > 0:  # not logged: part of the set is not comparable with the later rows
            self._measure(module, batches)

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        """For a loop other than `fit`'s, which validates through the hooks below."""
        self._validate_if_due(module)

    def is_due(self, module: AlphaFoldModule) -> bool:
        progress = module.progress
        wanted = _is_scheduled(module) or progress.step >= module.last_step
        is_sound = not (module.stop_signal or module.gave_up or module.failure)
        return wanted and is_sound and progress.validated_step != progress.step

    def batches(self, module: AlphaFoldModule) -> _Batches:
        return _Batches(self._validator, module.stop_request)

    def on_train_batch_end(self, *_: Any) -> None:
        """Lightning's loop asks `is_due`."""

    def on_validation_epoch_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._validator.begin()

    def on_validation_batch_start(
        self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._validator.add(batch, batch_idx)

    def on_validation_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        metrics = self._validator.finish()
        if self._announced(module, metrics) is None:
            raise ValidationCutShort
        self._record(module, metrics or {})

    def _validate_if_due(self, module: AlphaFoldModule) -> None:
        if self.is_due(module) and (metrics := self._measure(module)):
            self._record(module, metrics)

    def _validate_earlier(
        self, module: AlphaFoldModule, step: int, weights: Weights
    ) -> Result | None:
        validator, shown = self._validator, self._validator.chains
        with validator.holding(weights):
            metrics = self._measure(module, step=step)
        if step != module.progress.step:  # the report shows the latest weights' chains
            validator.chains = shown
        return Result(step, metrics, validator.non_finite) if metrics else None

    def _record(self, module: AlphaFoldModule, metrics: Mapping[str, float]) -> None:
        progress, board = module.progress, self._best.board
        progress.validated_step = progress.step
        self._journal.write(metrics)
        module.publish(metrics)
        result = Result(progress.step, dict(metrics), self._validator.non_finite)
        # Only those on schedule count, or patience would depend on where a run was paused.
        if progress.step > 0 and _is_scheduled(module):
            is_gain = board.raises_the_bar(result, module.options.min_delta)
            progress.validations_without_gain = (
                0 if is_gain else progress.validations_without_gain + 1
            )
        board.results[result.step] = result
        self._best.offer(result)
        if progress.step > 0 or module.last_step == 0:
            self._saver.save_if_among_best()
        if not module.is_over:
            self._journal.refresh_report()

    def _measure(
        self, module: AlphaFoldModule, max_batches: int | None = None, step: int | None = None
    ) -> dict[str, float] | None:
        metrics = self._validator.run(lambda: bool(module.stop_request.signal), max_batches)
        return self._announced(module, metrics, step)

    def _announced(
        self, module: AlphaFoldModule, metrics: dict[str, float] | None, step: int | None = None
    ) -> dict[str, float] | None:
        if metrics is None:
            module.stop_signal = max(module.ranks.collect(module.stop_request.signal or 0))
            module.share_failure(self._validator.failure)
        elif module.ranks.is_first:
            step = module.progress.step if step is None else step
            log.info("Validation at step %d: %s.", step, _summary(metrics, self._best.board.metric))
        return metrics


def _is_scheduled(module: AlphaFoldModule) -> bool:
    return module.progress.step % (module.options.val_check_interval or module.steps_per_epoch) == 0


def _summary(metrics: Mapping[str, float], chosen: Metric) -> str:
    counts = f"{metrics['val/chains']:.0f} scored, {metrics['val/skipped_chains']:.0f} left out"
    if "val/lddt_ca" not in metrics:
        return counts
    labels = {str(chosen): chosen.name, "val/lddt_ca": "lDDT-Cα", "val/loss": "loss"}
    shown = (f"{label} {metrics[name]:.3f}" for name, label in labels.items() if name in metrics)
    return f"{', '.join(shown)} ({counts})"
