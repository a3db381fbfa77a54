"""Lightning's Trainer, set up to drive the loop of one rank.

Its own strategies are not used. They send a second collective each step, tie a checkpoint to the
number of ranks, and under DeepSpeed cast the inputs and divide accumulated gradients twice.
"""

import logging
import signal
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import SingleDeviceStrategy

from openfold.training.module import AlphaFoldModule, Steps

# Advice about what we do by other means.
_EXPECTED_WARNINGS = ("configure_optimizers", "GPU available but not used", "srun", "LeafSpec")


class _StayOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Lightning would move the network to the host, but the run's end still needs it."""


class _OwnSignals(pl.Callback):
    """Lightning's SIGTERM handler would end the run without saving it."""

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, module.stop_request)
        trainer._signal_connector.received_sigterm = False  # ours has heard an early one too


def fit(module: AlphaFoldModule, steps: Steps, callbacks: Sequence[pl.Callback]) -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        for expected in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message=f".*{expected}")
        trainer = pl.Trainer(
            accelerator=module.ranks.device.type,
            strategy=_StayOnDevice(module.ranks.device),
            devices=1,
            plugins=[LightningEnvironment()],
            precision="32-true",  # the model opens autocast itself
            callbacks=[_OwnSignals(), *callbacks],
            max_epochs=1,
            deterministic="warn" if module.options.deterministic else None,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, steps)
