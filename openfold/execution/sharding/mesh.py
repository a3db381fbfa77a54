"""A job's ranks as a mesh of data x shard."""

import logging
import socket
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from openfold.execution.sharding.group import ShardGroup

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 1800


def arrange(hosts: Sequence[str], shards: int) -> list[list[int]]:
    """The ranks of each sample, given each rank's host. Those of one host go together."""
    left, groups = [], []
    for host in dict.fromkeys(hosts):
        own = [rank for rank, its_host in enumerate(hosts) if its_host == host]
        inside = len(own) - len(own) % shards
        groups += [own[start : start + shards] for start in range(0, inside, shards)]
        left += own[inside:]
    if left:
        log.warning(
            "%d ranks share a sample with ranks on other nodes, over the slower link between them. "
            "A --sample_shards that divides the ranks of a node avoids that.",
            len(left),
        )
    groups += [left[start : start + shards] for start in range(0, len(left), shards)]
    return sorted(map(sorted, groups))


def build_mesh(device_type: str, shards: int, timeout_seconds: float) -> DeviceMesh:
    """Call it on every rank of the default process group."""
    hosts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    rows = arrange(hosts, shards)
    # A mesh that made its own groups would give them torch's timeout.
    groups = [
        dist.new_subgroups_by_enumeration(lists, timedelta(seconds=timeout_seconds))[0]
        for lists in ([list(column) for column in zip(*rows, strict=True)], rows)
    ]
    return DeviceMesh.from_group(groups, device_type, rows, mesh_dim_names=("data", "shard"))


def shards_of(mesh: DeviceMesh) -> ShardGroup:
    return ShardGroup(mesh.size(1), mesh.get_local_rank("shard"), mesh.get_group("shard"))


def join_on_one_machine(meeting: Path, rank: int, size: int, device: torch.device) -> ShardGroup:
    """For processes that are no ranks yet. They meet in a new file, and hold one sample."""
    is_gpu = device.type == "cuda"
    if is_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if is_gpu else "gloo",
        timeout=timedelta(seconds=_TIMEOUT_SECONDS),
        store=dist.FileStore(str(meeting), size),
        rank=rank,
        world_size=size,
        device_id=device if is_gpu else None,
    )
    return shards_of(build_mesh(device.type, size, _TIMEOUT_SECONDS))
