"""Whether the ranks that a launcher has started can train together. The first one prints."""

import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from openfold.benchmarks.doctor import versions
from openfold.memory.capacity import format_bytes
from openfold.training.ranks.cluster import Placement
from openfold.training.ranks.group import Ranks, joined
from openfold.training.ranks.hardware import claim_device, device_type

TIMEOUT_SECONDS = 300.0
FOLDER_PATIENCE_SECONDS = 65.0  # NFS may remember for a minute that a file is not there
_MESSAGE_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}
_ROUNDS = 5
_GRADIENT_BYTES = 4 * 93_000_000  # AlphaFold2's


@dataclass(frozen=True)
class _Member:
    host: str
    device: str
    card: str | None  # its UUID
    versions: str


def examine_job(placement: Placement, folder: Path) -> bool:
    """Call it on every rank. All get the same answer."""
    device = claim_device(device_type("auto"), placement)
    with joined(placement, device, TIMEOUT_SECONDS, even_alone=False) as ranks:

        def say(line: str) -> None:
            if ranks.is_first:
                print(line, flush=True)

        members = ranks.collect(_describe(ranks))
        say(f"{len(members)} ranks on {len(set(ranks.hosts))} host(s), from {placement.launcher}")
        for rank, member in enumerate(members):
            say(f"  rank {rank:<5}{member.host}  {member.device}")
        faults = _mismatches(members)
        faults += _check_all_reduce(ranks, say)
        faults += _check_folder(ranks, folder, say)
        for fault in faults:
            say(f"  FAILED: {fault}")
        ranks.wait_for_all()  # a launcher may end the job as soon as one rank has left
    return not faults


def _describe(ranks: Ranks) -> _Member:
    host = ranks.hosts[ranks.rank]
    if ranks.device.type == "cpu":
        return _Member(host, f"CPU, {torch.get_num_threads()} thread(s)", None, versions())
    card = torch.cuda.get_device_properties(ranks.device)
    name = f"{ranks.device}: {card.name}, {format_bytes(card.total_memory)}, {card.uuid}"
    return _Member(host, name, str(card.uuid), versions())


def _mismatches(members: Sequence[_Member]) -> list[str]:
    faults: dict[str, str] = {}
    owners: dict[str, int] = {}
    for rank, member in enumerate(members):
        if member.versions != members[0].versions:
            faults[member.host] = (
                f"{member.host} has {member.versions}, but rank 0 has {members[0].versions}"
            )
        if member.card and owners.setdefault(member.card, rank) != rank:
            faults[member.card] = f"ranks {owners[member.card]} and {rank} have the same card"
    return list(faults.values())


def _check_all_reduce(ranks: Ranks, say: Callable[[str], None]) -> list[str]:
    size, count = _MESSAGE_BYTES[ranks.device.type], ranks.world_size
    message = torch.empty(size // 4, device=ranks.device)
    seconds, is_right = [], True
    for _ in range(_ROUNDS):
        message.fill_(ranks.rank + 1)
        ranks.wait_for_all()
        start = time.perf_counter()
        ranks.sum_(message)[0].item()
        seconds.append(time.perf_counter() - start)
        is_right &= bool((message == count * (count + 1) // 2).all())
    if ranks.any(not is_right):
        return ["an all-reduce gave the wrong sum"]
    rate = size / max(ranks.collect(min(seconds)))
    say(
        f"  all-reduce of {format_bytes(size)}: {rate / 1e9:.2f} GB/s, or "
        f"{2 * (count - 1) / count * rate / 1e9:.2f} GB/s on each link; "
        f"{_GRADIENT_BYTES / rate:.3f} s for AlphaFold2's gradient"
    )
    return []


def _check_folder(ranks: Ranks, folder: Path, say: Callable[[str], None]) -> list[str]:
    """Each rank writes a file, and looks for the first rank's; the first looks for them all."""
    token = ranks.from_rank(0, uuid.uuid4().hex)
    files = [folder / f".doctor.{token}.{rank}" for rank in range(ranks.world_size)]
    host, own = ranks.hosts[ranks.rank], files[ranks.rank]
    try:
        own.write_text(token)
        fault = None
    except OSError as error:
        fault = f"{host} cannot write in {folder}: {error.strerror}"
    try:
        faults = [each for each in ranks.collect(fault) if each]
        if not faults:
            unseen = _unseen(files if ranks.is_first else files[:1])
            pairs = ranks.collect([(ranks.rank, files.index(path)) for path in unseen])
            apart = (ranks.hosts[max(pair)] for each in pairs for pair in each)
            faults = [f"{each} does not share {folder} with {ranks.hosts[0]}" for each in apart]
    finally:
        with suppress(OSError):
            own.unlink()
    if not faults:
        say(f"  every rank can write in {folder.absolute()}, and it is the same folder for all")
    return list(dict.fromkeys(faults))


def _unseen(files: Sequence[Path]) -> list[Path]:
    deadline = time.monotonic() + FOLDER_PATIENCE_SECONDS
    while (unseen := [f for f in files if not os.path.exists(f)]) and time.monotonic() < deadline:
        time.sleep(0.5)
    return unseen
