"""Who is named when a rank is lost or slow. Here the ranks are threads around one store."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from openfold.training.ranks import heartbeats
from openfold.training.ranks.heartbeats import Heartbeats
from openfold.training.ranks.pace import Paces, Stopwatch
from tests.training.jobs import wait_until

HOSTS = ("a", "a", "b", "b")


@pytest.fixture
def job(monkeypatch):
    """`start(alive, behind)` gives the living ranks. They beat in step, however busy the host."""
    store, own = dist.HashStore(), threading.local()
    monkeypatch.setattr(heartbeats, "_collectives_begun", lambda: own.collectives)
    monkeypatch.setattr(heartbeats, "SILENCE_SECONDS", 120.0)

    def start(alive, behind=()):
        turn = threading.Barrier(len(alive))

        def connect(rank):
            own.collectives = [7, 2 - (rank in behind)]
            return SimpleNamespace(set=set_in_turn, check=store.check, multi_get=store.multi_get)

        def set_in_turn(key, value):
            store.set(key, value)
            turn.wait()

        ranks = [Heartbeats(lambda r=r: connect(r), r, HOSTS, 1) for r in alive]
        for rank in ranks:
            rank._period = 0.01
            stack.enter_context(rank)
        stack.callback(turn.abort)
        return ranks

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("alive", "behind", "finding"),
    [
        ((0, 1), (1,), "No sign of life from ranks 2, 3 on b."),
        ((1, 2, 3), (), "No sign of life from rank 0 on a."),
        ((0, 1, 2, 3), (2,), "Alive, but keeping the others waiting: rank 2 on b."),
        ((0, 1, 2, 3), (0,), "Alive, but keeping the others waiting: rank 0 on a."),
    ],
)
def test_the_lost_rank_is_named_once_unasked_and_to_all_who_ask(
    alive, behind, finding, job, caplog
):
    ranks = job(alive, behind)
    wait_until(lambda: caplog.messages, "the warning")
    with ThreadPoolExecutor(len(ranks)) as pool:
        assert set(pool.map(Heartbeats.who_is_lost, ranks)) == {finding}
    assert caplog.messages == [finding]


def test_nobody_is_blamed_for_a_broken_link(job, caplog):
    assert job(range(4))[3].who_is_lost() == "Every rank still answers, so look at the network."
    assert caplog.messages == []


def test_the_slowest_rank_is_that_of_the_steps_since_the_last_line():
    paces = Paces(HOSTS)
    paces.add([1, 9, 1, 1])
    paces.add([1, 1, 1, 2])
    assert paces.take_slowest() == "slowest: rank 1 on a (+4.00 s)"
    paces.add([1, 1, 1.5, 1])
    assert paces.take_slowest() == "slowest: rank 2 on b (+0.50 s)"


def test_a_gpu_is_timed_without_waiting_for_it(monkeypatch):
    clock, reached = count(step=500), [1000]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = next(clock)

        def query(self):
            return self.time <= reached[0]

        def elapsed_time(self, other):
            assert other.query()
            return other.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    stopwatch = Stopwatch(torch.device("cuda"))
    for _ in range(3):
        with stopwatch.running():
            pass
    assert stopwatch.take_seconds() == 0.5
    reached[0] = 2500
    assert [stopwatch.take_seconds() for _ in range(2)] == [1.0, 0.0]
