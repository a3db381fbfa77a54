"""Processes that build batches ahead, and are replaced when they die.

PyTorch's DataLoader cannot outlive a worker: it raises from a signal handler, even in the middle
of an update, and one that is killed while sending blocks the queue that all share. Here each
worker has a pipe of its own, and a death is only the end of that pipe.
"""

import logging
import multiprocessing
import os
import pickle
import random
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection

import numpy as np
import torch

from openfold.data.collate import CompactBatch
from openfold.data.loading import workers
from openfold.data.loading.batches import TrainBatches, ValidationBatches
from openfold.errors import InputError

logger = logging.getLogger(__name__)

MOST_RESTARTS = 5  # of each worker
_BATCHES_AHEAD = 4  # in each worker, to ride out a slow sample

Batches = TrainBatches | ValidationBatches


class WorkerPool:
    """A batch is a function of its number, so one that was lost is simply built again."""

    def __init__(self, batches: Batches, count: int, pin_memory: bool) -> None:
        self._batches, self._pin_memory = batches, pin_memory
        self._workers = [_Worker(batches, pin_memory) for _ in range(count)]
        self._restarts = [0] * count

    def in_order(self, numbers: range) -> Iterator[CompactBatch]:
        waiting = zip(numbers, cycle(range(len(self._workers))))
        ordered: deque[tuple[int, int, Future]] = deque()

        def order(count: int) -> None:
            for number, slot in islice(waiting, count):
                ordered.append((number, slot, self._workers[slot].order(number)))

        try:
            order(_BATCHES_AHEAD * len(self._workers))
            while ordered:
                number, slot, future = ordered[0]
                if (batch := future.result()) is None:
                    self._replace(slot, number)
                    for place, (lost, owner, _) in enumerate([*ordered]):
                        if owner == slot:
                            ordered[place] = lost, slot, self._workers[slot].order(lost)
                    continue
                ordered.popleft()
                order(1)
                yield batch
        finally:
            for _, _, future in ordered:
                future.cancel()

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _replace(self, slot: int, number: int) -> None:
        fate = workers.describe_exit(self._workers[slot].stop())
        if self._restarts[slot] == MOST_RESTARTS:
            raise InputError(
                f"A data worker has died {MOST_RESTARTS + 1} times. The last one {fate} before "
                f"it delivered {', '.join(self._batches.names(number))}. Give the job more "
                "memory, or lower data.data_module.data_loaders.num_workers."
            )
        self._restarts[slot] += 1
        logger.warning("A data worker %s. Another takes its place; no batch is lost.", fate)
        self._workers[slot] = _Worker(self._batches, self._pin_memory)


class _Worker:
    """A process, and the thread of ours that talks to it."""

    def __init__(self, batches: Batches, pin_memory: bool) -> None:
        context = multiprocessing.get_context(workers.START_METHOD)
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(  # type: ignore[attr-defined]
            target=_serve, args=(batches, far_end, os.getpid()), daemon=True
        )
        with far_end, workers.job_signals_held():
            self._process.start()
        self._thread = ThreadPoolExecutor(1)
        self._gpu = torch.cuda.current_device() if pin_memory else None
        weakref.finalize(self, self._process.kill)

    def order(self, number: int) -> "Future[CompactBatch | None]":
        """The result is None if the process has died."""
        return self._thread.submit(self._fetch, number)

    def stop(self) -> int:
        """Returns the exit status of the process."""
        self._process.kill()
        self._process.join()
        self._thread.shutdown(cancel_futures=True)
        self._pipe.close()
        return self._process.exitcode

    def _fetch(self, number: int) -> CompactBatch | None:
        try:
            self._pipe.send(number)
            outcome = self._pipe.recv()
        except (EOFError, OSError):
            return None
        if isinstance(outcome, Exception):
            raise outcome
        if self._gpu is None:
            return outcome
        with torch.cuda.device(self._gpu):  # a new thread would use the first GPU
            return outcome.pin_memory()


def _serve(batches: Batches, pipe: Connection, parent: int) -> None:
    workers.start_worker(parent, 0)
    torch.set_num_threads(1)  # the parent's pool of threads has not survived the fork
    with suppress(EOFError, ConnectionError):
        while True:
            number = pipe.recv()
            pipe.send(_outcome(batches, number))


def _outcome(batches: Batches, number: int) -> CompactBatch | Exception:
    # For edits that draw from the global generators, which every fork has in the same state.
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(number % 2**32)
    try:
        return batches[number]
    except InputError as error:
        return error
    except Exception as error:
        trace = f"In a data worker:\n{traceback.format_exc()}"
        try:
            sendable = pickle.loads(pickle.dumps(error))
        except Exception:
            sendable = RuntimeError(repr(error))
        sendable.add_note(trace)
        return sendable
