"""What happens between steps, the same on every rank: validation, then checkpoints."""

import io
import itertools
import logging
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch

from openfold.data.collate import CompactBatch
from openfold.data.loading.loaders import ValidationLoader
from openfold.errors import InputError
from openfold.settings.baseline import PRESET_VALUES, preset_values_to_store
from openfold.settings.legacy import say_once
from openfold.settings.storage import config_to_dict
from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.training.ranks.signals import StopRequest
from openfold.training.storage.checkpoints import FORMAT_VERSION, write_tensors
from openfold.training.storage.journal import Journal
from openfold.training.storage.run_folder import RunFolder
from openfold.training.validation import Validator
from openfold.weights.saving import save_weights

log = logging.getLogger(__name__)


class Checkpointing(StepCallback):
    """Gathering the state takes every rank; the first one writes it."""

    def __init__(
        self,
        folder: RunFolder,
        module: AlphaFoldModule,
        run: Mapping[str, Any],
        baseline: Mapping[str, Any] | None = None,
        guests: Sequence[pl.Callback] = (),
    ) -> None:
        """`baseline` is the preset as it was when the run began. The `guests`' state is stored."""
        self._folder, self._module, self._run = folder, module, dict(run)
        self._baseline, self._guests = baseline, guests
        self._owed = False
        self._restart_clock()

    def on_train_batch_end(self, *_: Any) -> None:
        """Not yet: the loop calls `after_step` once the step's validation is done too."""

    def on_save_checkpoint(
        self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]
    ) -> None:
        """What Lightning's own `ModelCheckpoint` writes can be resumed and loaded as ours can."""
        checkpoint.update(self._contents(), openfold_format=FORMAT_VERSION, optimizer_states=[])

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
            averaged = module.average.model.state_dict()
            save_weights(averaged, module.config, folder.weights, self._baseline)

    def restore_callbacks(self, state: Mapping[str, Any]) -> None:
        for guest in self._guests:
            if stored := state.get("callbacks", {}).get(guest.state_key):
                guest.load_state_dict(stored)

    def _save(self, name: str) -> None:
        contents = self._contents()
        if self._module.ranks.is_first:
            write_tensors(contents, self._folder.checkpoints / name)

    def _contents(self) -> dict[str, Any]:
        config = self._module.config
        states = ((guest.state_key, guest.state_dict()) for guest in self._guests)
        return self._module.training_state() | {
            "config": config_to_dict(config),
            PRESET_VALUES: preset_values_to_store(config, self._baseline),
            "run": self._run,
            "callbacks": {key: state for key, state in states if state and _can_store(key, state)},
        }

    def _restart_clock(self) -> None:
        if self._module.ranks.is_first:  # one clock for the job; its word travels with the verdict
            minutes = self._module.options.checkpoint_every_n_minutes
            self._module.checkpoint_deadline = time.monotonic() + 60 * minutes


def _can_store(key: str, state: Mapping[str, Any]) -> bool:
    """One object that needs unpickling would make the whole checkpoint unreadable."""
    try:
        torch.save(state, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        say_once(f"The state of {key} is not saved: it holds more than tensors and plain values.")
        return False
    return True


class ValidationCutShort(Exception):
    """Leaves Lightning's loop before a callback looks for metrics that a signal has prevented."""


class _Batches:
    """The validation set for Lightning. It ends early on a signal."""

    def __init__(self, loader: ValidationLoader, stop_request: StopRequest) -> None:
        self._loader, self._stop_request = loader, stop_request

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[CompactBatch]:
        yield from itertools.takewhile(lambda _: not self._stop_request.signal, self._loader)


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
        """For a loop other than `fit`'s, which validates through the hooks below."""
        self._validate_if_due(module)

    def is_due(self, module: AlphaFoldModule) -> bool:
        progress = module.progress
        wanted = _is_scheduled(module) or progress.step >= module.last_step
        is_sound = not module.stop_signal and not module.gave_up
        return wanted and is_sound and progress.validated_step != progress.step

    def batches(self, module: AlphaFoldModule) -> _Batches:
        assert self._validator.loader is not None
        return _Batches(self._validator.loader, module.stop_request)

    def on_train_batch_end(self, *_: Any) -> None:
        """Lightning's loop asks `is_due`."""

    def on_validation_epoch_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._validator.begin()
        self._batches_left = len(self.batches(module))

    def on_validation_batch_start(
        self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._validator.add(batch, batch_idx)
        self._batches_left -= 1

    def on_validation_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        metrics = self._validator.finish(is_complete=not self._batches_left)
        if self._announced(module, metrics) is None:
            raise ValidationCutShort
        self._record(module, metrics or {})

    def _validate_if_due(self, module: AlphaFoldModule) -> None:
        if self.is_due(module) and (metrics := self._measure(module)):
            self._record(module, metrics)

    def _record(self, module: AlphaFoldModule, metrics: Mapping[str, float]) -> None:
        progress, options = module.progress, module.options
        progress.validated_step = progress.step
        self._journal.write(metrics)
        module.publish(metrics)
        score = metrics.get("val/lddt_ca")
        if _is_scheduled(module):  # or patience would depend on where a run was paused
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
        return self._announced(module, metrics)

    def _announced(
        self, module: AlphaFoldModule, metrics: dict[str, float] | None
    ) -> dict[str, float] | None:
        if metrics is None:
            module.stop_signal = max(module.ranks.collect(module.stop_request.signal or 0))
        elif module.ranks.is_first:
            log.info("Validation at step %d: %s.", module.progress.step, _summary(metrics))
        return metrics


def _is_scheduled(module: AlphaFoldModule) -> bool:
    return module.progress.step % (module.options.val_check_interval or module.steps_per_epoch) == 0


def _summary(metrics: Mapping[str, float]) -> str:
    counts = f"{metrics['val/chains']:.0f} scored, {metrics['val/skipped_chains']:.0f} left out"
    if "val/lddt_ca" not in metrics:
        return counts
    return f"lDDT-Cα {metrics['val/lddt_ca']:.3f}, loss {metrics['val/loss']:.3f} ({counts})"
