"""The ranks that share each sample under --sample_shards, and how they get the same data."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from openfold.errors import InputError
from openfold.execution.sharding.group import ShardGroup
from openfold.execution.sharding.mesh import build_mesh, shards_of
from openfold.ops.policy import ExecutionPolicy
from openfold.ops.tiling import tile_bytes
from openfold.training.ranks.group import Ranks

T = TypeVar("T")


def with_shards(ranks: Ranks, shards: int, timeout_seconds: float) -> Ranks:
    if shards == 1:
        return ranks
    mesh = build_mesh(ranks.device.type, shards, timeout_seconds)
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    return replace(ranks, shards=shards_of(mesh), group_index=coordinate[0])


class FromFirstShard(Generic[T]):
    """The group's first rank reads the items, and every rank gets them, their end or their error.

    Ranks that each read for themselves would hold different chains as soon as one failed to read.
    """

    def __init__(self, items: Iterable[T], group: ShardGroup) -> None:
        self._items, self._group = items, group

    def __iter__(self) -> Iterator[T]:
        if self._group.size == 1:
            return iter(self._items)
        return self._send() if self._group.rank == 0 else self._receive()

    def _share(self, message: Any = None) -> Any:
        box = [message]
        dist.broadcast_object_list(box, group=self._group.process_group, group_src=0)
        return box[0] if self._group.rank else message

    def _send(self) -> Iterator[T]:
        items = iter(self._items)
        while True:
            try:
                found = [next(items)]
            except StopIteration:
                found = []
            except Exception as error:
                is_known = isinstance(error, InputError)
                self._share(str(error) if is_known else f"Reading the data failed: {error!r}.")
                raise
            if not self._share(found):
                return
            yield found[0]

    def _receive(self) -> Iterator[T]:
        while message := self._share():
            if isinstance(message, str):
                raise InputError(message)
            yield message[0]


def common_policy(choose: Callable[[], ExecutionPolicy], ranks: Ranks) -> ExecutionPolicy:
    """The first shard's choice. Shards that recomputed differently would miss each other."""
    if ranks.shards.size == 1:
        return choose()

    def choice() -> Iterator[ExecutionPolicy]:
        policy = choose()
        yield replace(policy, tile_bytes=policy.tile_bytes or tile_bytes(ranks.device))

    return next(iter(FromFirstShard(choice(), ranks.shards)))
