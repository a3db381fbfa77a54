"""The process that watches a node's ranks."""

import multiprocessing
import os
import signal
import time
from functools import partial

import pytest

from openfold.errors import InputError
from openfold.training.ranks import launch
from openfold.training.ranks.cluster import Placement


def fail_while_the_other_hangs(failure, placement):
    if placement.rank == 0:
        time.sleep(600)
    if failure == "input":
        raise InputError("a bad file")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("failure", "message"), [("input", "^a bad file$"), ("kill", "Rank 1 was killed by SIGKILL")]
)
def test_one_failed_rank_ends_them_all(failure, message, monkeypatch):
    monkeypatch.setattr(launch, "GRACE_SECONDS", 0.1)
    before = set(multiprocessing.active_children())
    with pytest.raises(InputError, match=message):
        launch.launch_ranks(partial(fail_while_the_other_hangs, failure), Placement(devices=2))
    assert set(multiprocessing.active_children()) <= before


def await_a_signal_to_the_launcher(folder, placement):
    received = []
    signal.signal(signal.SIGUSR1, lambda number, _frame: received.append(number))
    (folder / str(placement.rank)).touch()
    deadline = time.monotonic() + 120
    while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    if placement.rank == 0:
        os.kill(os.getppid(), signal.SIGUSR1)
    while not received and time.monotonic() < deadline:
        time.sleep(0.01)
    return 128 + received[0]


def test_a_signal_to_the_launcher_reaches_every_rank(tmp_path):
    ranks = partial(await_a_signal_to_the_launcher, tmp_path)
    assert launch.launch_ranks(ranks, Placement(devices=2)) == 128 + signal.SIGUSR1
