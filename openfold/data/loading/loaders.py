"""The training and validation loaders."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from ml_collections import ConfigDict
from torch.utils.data import DataLoader, Dataset

from openfold.data.collate import CompactBatch
from openfold.data.loading import workers
from openfold.data.loading.batches import TrainBatches, ValidationBatches
from openfold.data.loading.chain_set import ChainSet
from openfold.errors import InputError

logger = logging.getLogger(__name__)

_ENDLESS = 2**62
_BATCHES_AHEAD = 4  # in each worker, to ride out a slow sample
_MOST_NOTICES = 10


class _Outcomes(Dataset):
    """Hands back an `InputError` as a value; raised in a worker, it would gain a traceback."""

    def __init__(self, batches: TrainBatches | ValidationBatches):
        self.batches = batches

    def __getitem__(self, number: int) -> CompactBatch | InputError:
        try:
            return self.batches[number]
        except InputError as error:
            return error


def _unchanged(outcome: Any) -> Any:
    return outcome


class Loader:
    """Batches in order, from workers that start on first use and stay until `close`.

    Each iteration starts from the first batch. `failures` maps every bad chain met to its cause.
    """

    def __init__(
        self,
        batches: TrainBatches | ValidationBatches,
        numbers: range,
        local_world_size: int,
        pin_memory: bool,
    ):
        wanted = batches.config.data.data_module.data_loaders.num_workers
        if wanted is None:
            wanted = workers.default_workers(local_world_size)
        self.num_workers = min(wanted, len(numbers))
        self.failures: dict[str, str] = {}
        self._notices: set[str] = set()
        self._batches, self._numbers, self._pin_memory = batches, numbers, pin_memory
        self._loader: DataLoader | None = None
        self._outcomes: Iterator[CompactBatch | InputError] = iter(())

    def __iter__(self) -> Iterator[CompactBatch]:
        if self._loader is None:
            self._loader = self._make_loader()
        with workers.job_signals_held():
            self._outcomes = iter(self._loader)
        return self._deliver()

    def close(self) -> None:
        """Stop the workers: PyTorch does so when the last reference to their iterator goes."""
        self._loader, self._outcomes = None, iter(())

    def _make_loader(self) -> DataLoader:
        in_workers: dict[str, Any] = {
            "num_workers": self.num_workers,
            "persistent_workers": True,
            "prefetch_factor": _BATCHES_AHEAD,
            "multiprocessing_context": workers.START_METHOD,
            "worker_init_fn": partial(workers.start_worker, os.getpid()),
        }
        return DataLoader(
            _Outcomes(self._batches),
            batch_size=None,
            sampler=self._numbers,
            collate_fn=_unchanged,
            pin_memory=self._pin_memory,
            generator=torch.Generator(),  # or it would draw a seed from dropout's generator
            **(in_workers if self.num_workers else {}),
        )

    def _deliver(self) -> Iterator[CompactBatch]:
        while (outcome := next(self._outcomes, None)) is not None:
            if isinstance(outcome, InputError):
                self.close()
                raise outcome
            self._report(outcome)
            yield outcome

    def _report(self, batch: CompactBatch) -> None:
        for name, cause in batch.failures:
            if name not in self.failures:
                self.failures[name] = cause
                logger.warning("Skipping %s: %s", name, cause)
        for notice in batch.notices:
            if notice not in self._notices and len(self._notices) < _MOST_NOTICES:
                self._notices.add(notice)
                last = len(self._notices) == _MOST_NOTICES
                logger.warning("%s%s", notice, " Further cases are not shown." if last else "")


class ValidationLoader(Loader):
    def __len__(self) -> int:
        return len(self._numbers)


def train_loader(
    train: ChainSet,
    distillation: ChainSet | None,
    config: ConfigDict,
    seed: int,
    start_step: int = 0,
    rank: int = 0,
    world_size: int = 1,
    accumulation: int = 1,
    *,
    local_world_size: int = 1,
    pin_memory: bool = False,
) -> Loader:
    """This rank's micro-batches without end, `accumulation` to a step, from `start_step` on."""
    sets = [train] if distillation is None else [train, distillation]
    batches = TrainBatches(sets, config, seed, rank, world_size, accumulation)
    return Loader(batches, range(start_step * accumulation, _ENDLESS), local_world_size, pin_memory)


def validation_loader(
    chains: ChainSet,
    config: ConfigDict,
    rank: int = 0,
    world_size: int = 1,
    *,
    local_world_size: int = 1,
    pin_memory: bool = False,
) -> ValidationLoader:
    """This rank's share of the set. Weigh each sample by its batch's `weights`."""
    batches = ValidationBatches(chains, config, rank, world_size)
    return ValidationLoader(batches, range(len(batches)), local_world_size, pin_memory)
