"""The process group, and the few collectives that training needs."""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from openfold.errors import InputError
from openfold.execution.sharding.group import ALONE, ShardGroup
from openfold.training.ranks.cluster import Placement, free_port, host_name
from openfold.training.ranks.heartbeats import SILENCE_SECONDS, Heartbeats

T = TypeVar("T")
# gloo raises plain RuntimeErrors, and those of transfers that share a failed link name no source.
_LOST_CONTACT = re.compile(r"gloo/|NCCL|pair closure|(closed|reset) by peer|Timed out waiting")
# The group must outlive DDP's reducer. The reducer would close it while holding the GIL, which
# gloo's thread needs to free the last collective's tensors, and the rank would hang at its end.
_latest_group: list[Any] = []


@dataclass(frozen=True)
class Ranks:
    """This rank's view of the job. With one rank, every collective is a plain return."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    shards: ShardGroup = ALONE  # the ranks that hold the same samples as this one
    group_index: int | None = None  # of that group among all, if it has several ranks
    hosts: tuple[str, ...] = ()  # of every rank, in a job of several

    @property
    def data_rank(self) -> int:
        return self.rank if self.group_index is None else self.group_index

    @property
    def data_size(self) -> int:
        """How many ranks, or groups of shards, have samples of their own."""
        return self.world_size // self.shards.size

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def collect(self, item: T) -> list[T]:
        """Every rank's item, on every rank. Not for the path of an ordinary step."""
        if self.world_size == 1:
            return [item]
        items: list[Any] = [None] * self.world_size
        dist.all_gather_object(items, item)
        return items

    def from_rank(self, source: int, item: T) -> T:
        """That rank's item, on every rank."""
        items = [item]
        if self.world_size > 1:
            dist.broadcast_object_list(items, source)
        return items[0]

    def on_first(self, action: Callable[[], T]) -> T:
        """The first rank acts. Every rank gets its result, or its refusal."""
        result: Any = None
        refusal = None
        if self.is_first:
            try:
                result = action()
            except InputError as error:
                refusal = error
        result, message = self.collect((result, refusal and str(refusal)))[0]
        if message is not None:
            raise refusal or InputError(message)
        return result

    def any(self, flag: bool) -> bool:
        if self.world_size == 1:
            return bool(flag)
        return bool(self.sum_(torch.tensor(float(flag), device=self.device)).item())

    def copy_from_first_(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(tensor.detach(), 0)

    def wait_for_all(self) -> None:
        self.sum_(torch.zeros(1, device=self.device)).item()


@contextmanager
def joined(
    placement: Placement, device: torch.device, timeout_seconds: float, *, even_alone: bool
) -> Iterator[Ranks]:
    """Join the job's process group. A rank that dies or stalls becomes an error here."""
    ranks = Ranks(device, placement.rank, placement.world_size, placement.local_rank)
    if placement.world_size == 1 and not even_alone:
        yield ranks
        return
    os.environ.update(  # DeepSpeed reads these too, and takes LOCAL_RANK for the GPU's index
        MASTER_ADDR=placement.address,
        MASTER_PORT=str(placement.port or free_port()),
        RANK=str(placement.rank),
        WORLD_SIZE=str(placement.world_size),
        LOCAL_RANK=str(device.index if device.type == "cuda" else placement.local_rank),
    )
    port, heartbeats, beating = int(os.environ["MASTER_PORT"]), None, ExitStack()
    try:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            timeout=timedelta(seconds=timeout_seconds),
            device_id=device if device.type == "cuda" else None,
        )
        _latest_group[:] = [dist.group.WORLD]
        hosts, tokens = zip(*ranks.collect((host_name(), uuid.uuid4().hex)), strict=True)
        if placement.world_size > 1:
            ranks = replace(ranks, hosts=hosts)
            connect = partial(_own_connection, placement.address, port, tokens[0])
            heartbeats = Heartbeats(connect, ranks.rank, hosts, timeout_seconds)
            beating.enter_context(heartbeats)
        yield ranks
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or _LOST_CONTACT.search(str(error))):
            raise
        who = f"{heartbeats.who_is_lost()} " if heartbeats else ""
        raise InputError(
            f"Rank {placement.rank} has no contact with the other ranks (they meet at "
            f"{placement.address}:{port}): one has died, or did not answer within "
            f"{timeout_seconds:g} s (--rank_timeout). {who}Continue with --resume_from_ckpt auto. "
            f"The cause: {str(error).splitlines()[0]}"
        ) from error
    finally:
        beating.close()
        if placement.world_size == 1 and dist.is_initialized():
            dist.destroy_process_group()
    if placement.world_size > 1:  # not after an error: it would wait for ranks that may be gone
        dist.destroy_process_group()


def _own_connection(address: str, port: int, token: str) -> dist.Store:
    """The group's own may be busy waiting. Under torchrun, the store outlasts a restart."""
    store = dist.TCPStore(address, port, timeout=timedelta(seconds=6 * SILENCE_SECONDS))
    return dist.PrefixStore(f"heartbeats/{token}", store)
