"""Lightning's Trainer, set up to drive the loop of one rank and to tell callbacks the truth.

Its own strategies are not used. They send a second collective each step, tie a checkpoint to the
number of ranks, and under DeepSpeed cast the inputs and divide accumulated gradients twice.
"""

import logging
import math
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, ModelSummary, ProgressBar
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.plugins.environments import LightningEnvironment

from openfold.training.callbacks import Validation, ValidationCutShort
from openfold.training.checkpointing import Checkpointing
from openfold.training.module import AlphaFoldModule, StepCallback, StepData, Steps
from openfold.training.ranks.strategy import RankStrategy
from openfold.training.storage.journal import Journal

# Advice about what we do by other means.
_EXPECTED_WARNINGS = (
    *("GPU available but not used", "srun", "LeafSpec", "is smaller than the logging interval"),
    *("You defined a `validation_step`", "in eval mode at the start"),
)


class _Epochs:
    """The steps as epochs. Lightning iterates anew for each, and they go on where they were."""

    def __init__(self, steps: Steps, per_epoch: int) -> None:
        self._steps, self._per_epoch = iter(steps), per_epoch

    def __len__(self) -> int:
        return self._per_epoch

    def __iter__(self) -> Iterator[StepData]:
        return self._steps


class _StepLoop(_TrainingEpochLoop):
    """Lightning's loop, at the position of our run and on its schedule of validation."""

    def __init__(
        self, trainer: pl.Trainer, module: AlphaFoldModule, callbacks: Sequence[Any]
    ) -> None:
        super().__init__(trainer, max_steps=trainer.max_steps)
        self._module = module
        self._validation = next((c for c in callbacks if isinstance(c, Validation)), None)
        self._savers = [c for c in callbacks if isinstance(c, Checkpointing)]
        self._has_guests = not all(isinstance(c, StepCallback) for c in callbacks)
        step = self._batches_that_stepped = module.progress.step
        _set_all(self.batch_progress.total, step)

    @property
    def global_step(self) -> int:
        return self._module.progress.step

    def reset(self) -> None:
        super().reset()
        _set_all(self.batch_progress.current, self.global_step % self._module.steps_per_epoch)

    def _broadcast_sigterm_tensor(self) -> None:
        """Signals travel with the verdict."""

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._validation is not None and self._validation.is_due(self._module)

    def on_advance_end(self, data_fetcher: Any) -> None:
        try:
            super().on_advance_end(data_fetcher)
        except ValidationCutShort:
            self.trainer.training = True
        self.agree_on_stopping()
        for saver in self._savers:
            assert self._module.result is not None
            saver.after_step(self._module, self._module.result)

    def agree_on_stopping(self) -> None:
        """A callback may ask for it on one rank alone. Only a run that has any pays for asking."""
        trainer, module = self.trainer, self._module
        if self._has_guests and not module.is_over:
            module.stopped_by_callback = module.ranks.any(trainer.should_stop)
        trainer.should_stop = module.is_over


def _set_all(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count


class _OwnSignals(pl.Callback):
    """Lightning's SIGTERM handler would end the run without saving it."""

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, module.stop_request)
        trainer._signal_connector.received_sigterm = False  # ours has heard an early one too


class _AfterTheEpoch(Checkpoint):
    """Lightning calls the callbacks of this kind last."""

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        trainer.fit_loop.epoch_loop.agree_on_stopping()  # type: ignore[attr-defined]


def fit(module: AlphaFoldModule, steps: Steps, callbacks: Sequence[pl.Callback]) -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    journal = next((c for c in callbacks if isinstance(c, Journal)), None)
    validation = next((c for c in callbacks if isinstance(c, Validation)), None)
    last_step, per_epoch = module.progress.step + len(steps), module.steps_per_epoch
    with warnings.catch_warnings():
        for expected in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message=f".*{expected}")
        trainer = pl.Trainer(
            accelerator=module.ranks.device.type,
            strategy=RankStrategy(module.ranks, module.strategy.optimizer),
            devices=1,
            plugins=[LightningEnvironment()],
            precision="32-true",  # the model opens autocast itself
            callbacks=[_OwnSignals(), *callbacks, _AfterTheEpoch()],
            logger=(journal and journal.loggers) or False,
            log_every_n_steps=module.options.log_every_n_steps,
            default_root_dir=module.options.output_dir,
            max_steps=last_step,
            max_epochs=math.ceil(last_step / per_epoch),
            # So that callbacks which watch a metric look after each validation, if there are any.
            check_val_every_n_epoch=None if validation else 1,
            val_check_interval=(module.options.val_check_interval or per_epoch)
            if validation
            else 1.0,
            num_sanity_val_steps=0,
            use_distributed_sampler=False,
            deterministic="warn" if module.options.deterministic else None,
            enable_checkpointing=True,  # only those among the callbacks
            enable_progress_bar=any(isinstance(c, ProgressBar) for c in callbacks),
            enable_model_summary=any(isinstance(c, ModelSummary) for c in callbacks),
        )
        trainer.fit_loop.epoch_loop = _StepLoop(trainer, module, callbacks)
        for tracker in (
            trainer.fit_loop.epoch_progress.total,
            trainer.fit_loop.epoch_progress.current,
        ):
            _set_all(tracker, module.progress.step // per_epoch)
        if journal:
            trainer._logger_connector.log_metrics = _writer(journal)  # type: ignore[method-assign]
        trainer.fit(module, _Epochs(steps, per_epoch), validation and validation.batches(module))


def _writer(journal: Journal) -> Any:
    """What `self.log` collects goes where our own metrics go, under the same step."""

    def log_metrics(metrics: Mapping[str, Any], step: int | None = None) -> None:
        if metrics:
            journal.write({name: float(value) for name, value in metrics.items() if name != "step"})

    return log_metrics
