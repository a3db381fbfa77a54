"""What happens between steps, the same on every rank: validation, then checkpoints."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from openfold.errors import InputError
from openfold.settings.storage import config_to_dict
from openfold.training.checkpoints import write_tensors
from openfold.training.journal import Journal
from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.training.run_folder import RunFolder
from openfold.training.validation import Validator
from openfold.weights.saving import save_weights

log = logging.getLogger(__name__)


class Checkpointing(StepCallback):
    """Gathering the state takes every rank; the first one writes it."""

    def __init__(self, folder: RunFolder, module: AlphaFoldModule, run: Mapping[str, Any]) -> None:
        self._folder, self._module, self._run = folder, module, dict(run)
        self._owed = False
        self._restart_clock()

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        options, step = module.options, module.progress.step
        if options.checkpoint_every_epoch and module.at_epoch_end:
            self.save_or_warn(f"{step // module.steps_per_epoch - 1}-{step}.ckpt")
        every = options.checkpoint_every_n_steps
        self._owed |= module.at_epoch_end or result.verdict.checkpoint_due
        self._owed |= every is not None and step % every == 0
        # Weights that give nothing but NaN must not replace the last good ones.
        if self._owed and not module.progress.skipped_in_a_row and not module.is_over:
            self.save_or_warn(self._folder.last_checkpoint.name)
            self._owed = False
            self._restart_clock()

    def save_or_warn(self, name: str) -> None:
        try:
            self._save(name)
        except InputError as error:
            log.warning("%s Earlier checkpoints are intact, and training goes on.", error)

    def save_at_exit(self) -> None:
        """The last checkpoint and the averaged weights. Failing now fails the run."""
        module, folder = self._module, self._folder
        has_one = any(module.ranks.collect(folder.last_checkpoint.exists()))
        if not (module.gave_up and has_one):
            self._save(folder.last_checkpoint.name)
        if module.ranks.is_first and not module.gave_up:
            save_weights(module.average.model.state_dict(), module.config, folder.weights)

    def _save(self, name: str) -> None:
        state = self._module.training_state()
        if self._module.ranks.is_first:
            settings = {"config": config_to_dict(self._module.config), "run": self._run}
            write_tensors(settings | state, self._folder.checkpoints / name)

    def _restart_clock(self) -> None:
        if self._module.ranks.is_first:  # one clock for the job; its word travels with the verdict
            minutes = self._module.options.checkpoint_every_n_minutes
            self._module.checkpoint_deadline = time.monotonic() + 60 * minutes


class Validation(StepCallback):
    """Validates on schedule, keeps the best checkpoint and counts toward early stopping."""

    def __init__(self, validator: Validator, journal: Journal, saver: Checkpointing) -> None:
        self._validator, self._journal, self._saver = validator, journal, saver

    def before_training(self, module: AlphaFoldModule) -> None:
        batches = module.options.num_sanity_val_steps
        if module.progress.step > 0 or module.last_step == 0:
            self._validate_if_due(module)  # a signal may have come first
        elif batches > 0:  # not logged: part of the set is not comparable with the later rows
            self._measure(module, batches)
        elif batches < 0 and (metrics := self._measure(module)):
            self._journal.write(metrics)

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        if not module.stop_signal and not module.gave_up:
            self._validate_if_due(module)

    def _validate_if_due(self, module: AlphaFoldModule) -> None:
        progress, options = module.progress, module.options
        scheduled = progress.step % (options.val_check_interval or module.steps_per_epoch) == 0
        due = scheduled or progress.step >= module.last_step
        if not due or progress.validated_step == progress.step:
            return
        metrics = self._measure(module)
        if metrics is None:
            return
        progress.validated_step = progress.step
        self._journal.write(metrics)
        score = metrics.get("val/lddt_ca")
        if scheduled:  # or patience would depend on where a run was paused
            beaten = progress.lddt_to_beat
            if score is not None and (beaten is None or score > beaten + options.min_delta):
                progress.lddt_to_beat, progress.validations_without_gain = score, 0
            else:
                progress.validations_without_gain += 1
        if score is not None and (progress.best_lddt is None or score > progress.best_lddt):
            progress.best_lddt = score
            if options.checkpoint_best_val:
                self._saver.save_or_warn("best.ckpt")
        if not module.is_over:
            self._journal.refresh_report()

    def _measure(
        self, module: AlphaFoldModule, max_batches: int | None = None
    ) -> dict[str, float] | None:
        metrics = self._validator.run(lambda: bool(module.stop_request.signal), max_batches)
        if metrics is None:
            module.stop_signal = max(module.ranks.collect(module.stop_request.signal or 0))
        elif module.ranks.is_first:
            log.info("Validation at step %d: %s.", module.progress.step, _summary(metrics))
        return metrics


def _summary(metrics: Mapping[str, float]) -> str:
    counts = f"{metrics['val/chains']:.0f} scored, {metrics['val/skipped_chains']:.0f} left out"
    if "val/lddt_ca" not in metrics:
        return counts
    return f"lDDT-Cα {metrics['val/lddt_ca']:.3f}, loss {metrics['val/loss']:.3f} ({counts})"
