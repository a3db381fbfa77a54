"""Starts the ranks of one node and watches over them. No torch here."""

import dataclasses
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from openfold.data.loading.workers import describe_exit
from openfold.errors import InputError
from openfold.training.ranks.cluster import Placement, free_port
from openfold.training.ranks.signals import STOP_SIGNALS, handling

# After one rank has failed, the others get this long to notice it and to save.
GRACE_SECONDS = 60.0
_REPORTED_ERROR = 3
_EXPLAINED_STATUSES = {0, _REPORTED_ERROR, *(128 + number for number in STOP_SIGNALS)}

RankFunction = Callable[[Placement], int]


def launch_ranks(function: RankFunction, placement: Placement) -> int:
    """Run `function` in one process per device. Returns the job's status; no rank outlives it."""
    context = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
    errors, report_error = context.Pipe(duplex=False)
    port = free_port()
    places = [
        dataclasses.replace(placement, rank=rank, local_rank=rank, port=port)
        for rank in range(placement.devices)
    ]
    ranks = [
        context.Process(target=_run_rank, args=(function, place, report_error)) for place in places
    ]

    def pass_on(number: int, _frame: object) -> None:
        for rank in ranks:  # the terminal has sent Ctrl-C to every rank already
            if rank.pid is not None and rank.exitcode is None and number != signal.SIGINT:
                os.kill(rank.pid, number)

    with handling(STOP_SIGNALS, pass_on):
        try:
            for rank in ranks:
                rank.start()
            return _await_ranks(ranks, errors)
        finally:
            for rank in ranks:
                if rank.is_alive():
                    rank.kill()
                    rank.join()


def _await_ranks(ranks: Sequence[BaseProcess], errors: Connection) -> int:
    failure, deadline = "", float("inf")
    running = list(ranks)
    while running and time.monotonic() < deadline:
        # Data workers inherit a rank's sentinel, so its death can only be polled for.
        wait([errors, *(rank.sentinel for rank in running)], timeout=0.2)
        running = [rank for rank in ranks if rank.exitcode is None]
        messages = [
            f"Rank {index} {describe_exit(rank.exitcode)}, so the job is stopped."
            for index, rank in enumerate(ranks)
            if rank.exitcode is not None and rank.exitcode not in _EXPLAINED_STATUSES
        ]
        while errors.poll():
            messages.append(errors.recv())
        if messages and not failure:
            failure, deadline = messages[0], time.monotonic() + GRACE_SECONDS
    if failure:
        raise InputError(failure)
    return max(rank.exitcode or 0 for rank in ranks)


def _run_rank(function: RankFunction, placement: Placement, report_error: Connection) -> None:
    multiprocessing.set_start_method(None, force=True)  # data workers start the usual way
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        sys.exit(function(placement))
    except InputError as error:  # every rank finds the same bad input; it is printed once
        report_error.send(str(error))
        sys.exit(_REPORTED_ERROR)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
