"""The training and validation loaders."""

import logging
from collections.abc import Iterator

import torch
from ml_collections import ConfigDict

from openfold.data.collate import CompactBatch
from openfold.data.loading import workers
from openfold.data.loading.batches import TrainBatches, ValidationBatches
from openfold.data.loading.chain_set import ChainSet
from openfold.data.loading.pool import WorkerPool

logger = logging.getLogger(__name__)

_ENDLESS = 2**62
_MOST_NOTICES = 10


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
        self._batches, self._numbers = batches, numbers
        self._pin_memory = pin_memory and torch.cuda.is_available()
        self._pool: WorkerPool | None = None

    def __iter__(self) -> Iterator[CompactBatch]:
        if not self.num_workers:
            return self._deliver(map(self._build_here, self._numbers))
        if self._pool is None:
            self._pool = WorkerPool(self._batches, self.num_workers, self._pin_memory)
        return self._deliver(self._pool.in_order(self._numbers))

    def close(self) -> None:
        """Stop the workers."""
        if self._pool is not None:
            self._pool.close()
        self._pool = None

    def _build_here(self, number: int) -> CompactBatch:
        batch = self._batches[number]
        return batch.pin_memory() if self._pin_memory else batch

    def _deliver(self, batches: Iterator[CompactBatch]) -> Iterator[CompactBatch]:
        try:
            for batch in batches:
                self._report(batch)
                yield batch
        except Exception:
            self.close()
            raise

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
