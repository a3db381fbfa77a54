"""The other ranks of a sharded prediction. They run the network; the caller does all the rest."""

import atexit
import multiprocessing
import pickle
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from openfold.data.collate import CompactBatch
from openfold.data.expand import expand
from openfold.errors import InputError
from openfold.execution.sharding.group import ALONE, ShardGroup, shard
from openfold.execution.sharding.mesh import join_on_one_machine
from openfold.execution.sharding.tensor import Sharded, whole
from openfold.features import Batch
from openfold.notices import speak_as_rank

_SECONDS_TO_EXIT = 2


def device_of(first: torch.device, rank: int) -> torch.device:
    return first if first.type == "cpu" else torch.device(first.type, (first.index or 0) + rank)


def check_devices(first: torch.device, shards: int) -> None:
    if first.type == "cpu" or shards == 1:
        return
    if (last := device_of(first, shards - 1)).index >= (visible := torch.cuda.device_count()):
        raise InputError(
            f"--sample_shards {shards} needs the GPUs {first} to {last}, but torch sees {visible}."
        )


@torch.no_grad()
def _run_share(
    group: ShardGroup, device: torch.device, model: Any, compact: CompactBatch, keep_all: bool
) -> tuple[Batch, dict[str, Any]]:
    """The outputs that stay sharded are the largest: they come to the host, or are dropped."""
    features = {name: x[0] for name, x in expand(compact.to(device), model.config).items()}
    shard(model, group)
    try:
        outputs = model.to(device)(features)
    finally:
        shard(model, ALONE)
    for name in [name for name, x in outputs.items() if isinstance(x, Sharded)]:
        parts = outputs.pop(name)
        if keep_all and group.rank == 0:
            outputs[name] = whole(parts).cpu()
        elif keep_all:
            whole(parts)
    return features, outputs


def _follow(pipe: Connection, meeting: Path, rank: int, size: int, device: torch.device) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller ends its followers
    speak_as_rank(rank, setting_up=True)
    pipe.send(None)
    group = join_on_one_machine(meeting, rank, size, device)
    with suppress(EOFError):
        while True:
            threads, seed, *task = pickle.loads(pipe.recv_bytes())
            torch.set_num_threads(threads)
            torch.manual_seed(seed)
            _run_share(group, device, *task)


class _Team:
    def __init__(self, device: torch.device, size: int) -> None:
        self.key, self._device = (device, size), device
        self._folder = tempfile.TemporaryDirectory(prefix="openfold_shards_")
        context, meeting = multiprocessing.get_context("spawn"), Path(self._folder.name, "meeting")
        self._pipes, self._followers = [], []
        for rank in range(1, size):
            ours, theirs = context.Pipe()
            place = theirs, meeting, rank, size, device_of(device, rank)
            self._followers.append(context.Process(target=_follow, args=place, daemon=True))
            self._followers[-1].start()
            self._pipes.append(ours)
            theirs.close()
        try:
            for pipe in self._pipes:
                pipe.recv()
        except EOFError:
            self.close()
            raise InputError(
                "A rank of --sample_shards could not start. In a script, predict under "
                '`if __name__ == "__main__":`.'
            ) from None
        self._group = join_on_one_machine(meeting, 0, size, device)

    def run(self, model: nn.Module, compact: CompactBatch, keep_all: bool, seed: int) -> Any:
        """The network goes along each time, since its owner may have changed it."""
        is_gpu, threads = self._device.type == "cuda", torch.get_num_threads()
        share = threads if is_gpu else max(1, threads // self._group.size)
        message = pickle.dumps((share, seed, model.cpu(), compact, keep_all))
        for pipe in self._pipes:
            pipe.send_bytes(message)
        with torch.random.fork_rng([self._device] if is_gpu else []), _with_threads(share):
            torch.manual_seed(seed)  # for an edited network that draws numbers
            return _run_share(self._group, self._device, model, compact, keep_all)

    def ended(self) -> str:
        for follower in self._followers:
            follower.join(_SECONDS_TO_EXIT)
        codes = enumerate((follower.exitcode for follower in self._followers), 1)
        return ", ".join(f"rank {rank} with status {code}" for rank, code in codes if code)

    def close(self) -> None:
        for follower in self._followers:
            follower.kill()
            follower.join()
        if dist.is_initialized():
            dist.destroy_process_group()
        self._folder.cleanup()


@contextmanager
def _with_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


_teams: list[_Team] = []  # at most one, since it owns the default process group


@atexit.register
def dismiss_followers() -> None:
    while _teams:
        _teams.pop().close()


def run_sharded(
    model: nn.Module,
    compact: CompactBatch,
    device: torch.device,
    shards: int,
    keep_all: bool,
    seed: int,
) -> tuple[Batch, dict[str, Any]]:
    """The features and outputs. Followers start at the first call, and anew after a failure."""
    if not (_teams and _teams[0].key == (device, shards)):
        dismiss_followers()
        if dist.is_initialized():
            raise InputError(
                "A predictor with sample_shards starts its own ranks, and this process is a rank "
                "of another job. There, use openfold.execution.sharding.group.shard on the network."
            )
        _teams.append(_Team(device, shards))
    try:
        return _teams[0].run(model, compact, keep_all, seed)
    except BaseException as error:
        ended = _teams[0].ended() if isinstance(error, RuntimeError | OSError) else ""
        dismiss_followers()
        if ended:
            raise InputError(f"A shard of this prediction has ended: {ended}.") from error
        raise
