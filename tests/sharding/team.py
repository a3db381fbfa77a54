"""Real gloo ranks that hold one sample, and run the functions that a test sends them."""

import logging
import multiprocessing
import pickle
import traceback
from datetime import timedelta
from logging.handlers import BufferingHandler
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from openfold.execution.sharding.mesh import build_mesh, shards_of
from openfold.settings.legacy import say_once
from openfold.training.ranks.cluster import free_port
from tests.training.jobs import _PRELOADED, TIMEOUT


def _serve(rank, size, port, pipe):
    torch.set_num_threads(1)
    meeting = {"init_method": f"tcp://127.0.0.1:{port}", "timeout": timedelta(seconds=TIMEOUT)}
    dist.init_process_group("gloo", rank=rank, world_size=size, **meeting)
    group = shards_of(build_mesh("cpu", size, TIMEOUT))
    logging.getLogger("openfold").addHandler(heard := BufferingHandler(1000))
    while True:
        function, arguments = pipe.recv()
        say_once.cache_clear()
        heard.flush()
        try:
            answer = function(group, *arguments), None
        except Exception:
            answer = None, traceback.format_exc()
        pipe.send_bytes(pickle.dumps((*answer, [record.getMessage() for record in heard.buffer])))


class Team:
    def __init__(self, size):
        context, port = multiprocessing.get_context("forkserver"), free_port()
        context.set_forkserver_preload(_PRELOADED)
        self._pipes, self._ranks, self.said = [], [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self._ranks.append(context.Process(target=_serve, args=(rank, size, port, theirs)))
            self._ranks[-1].start()
            self._pipes.append(ours)

    @property
    def is_alive(self):
        return all(rank.is_alive() for rank in self._ranks)

    def run(self, function, *arguments):
        """Each rank's `function(group, *arguments)`. `said` is then what they logged."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, TIMEOUT)
                assert ready, "the ranks hang"
                for pipe in ready:
                    results[pipe], error, self.said = pickle.loads(pipe.recv_bytes())
                    assert error is None, error
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for rank in self._ranks:
            rank.kill()
            rank.join()
