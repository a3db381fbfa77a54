"""Finds the rank, and so the host, that a job has lost.

A collective that fails names nobody, and NCCL's timeout ends the process without an exception.
So a thread of each rank keeps writing to the job's store, and the first rank's thread reads it
all and speaks up before that timeout. Silence is counted in the reader's own beats: no clocks are
compared, and a reader that was held up itself blames nobody.
"""

import itertools
import json
import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

log = logging.getLogger(__name__)

SILENCE_SECONDS = 10.0  # before a warning, while no collective has failed
_BEATS_TO_JUDGE = 6  # once one has
_MOST_BEATS_PER_SECOND = 512  # of all ranks together
_MOST_NAMED = 4


class _Unchanged:
    """For how many readings a value has been the same."""

    def __init__(self) -> None:
        self.value: Any = None
        self.readings = 0

    def read(self, value: Any) -> None:
        self.readings = self.readings + 1 if value == self.value else 0
        self.value = value


class Heartbeats:
    """Beats from `__enter__` to `__exit__`. `connect` gives a store that all ranks share."""

    def __init__(
        self, connect: Callable[[], dist.Store], rank: int, hosts: Sequence[str], timeout: float
    ) -> None:
        self._connect, self._rank, self._hosts = connect, rank, hosts
        self._period = max(0.5, len(hosts) / _MOST_BEATS_PER_SECOND)
        self._silent_after = self._in_beats(min(SILENCE_SECONDS, timeout / 2))
        self._stuck_after = self._in_beats(timeout / 2)
        self._beats = [_Unchanged() for _ in hosts]
        self._collectives = [_Unchanged() for _ in hosts]
        self._asks = False
        self._beats_since_asked = 0
        self._warning = self._answer = ""
        self._answered, self._done = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeats", daemon=True)

    def __enter__(self) -> "Heartbeats":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join(SILENCE_SECONDS)  # it may be waiting for a host that is gone

    def who_is_lost(self) -> str:
        """After a collective has failed: a sentence, which takes a few beats to find."""
        self._asks = True
        if not self._answered.wait(SILENCE_SECONDS + 4 * _BEATS_TO_JUDGE * self._period):
            return self._silent([0])  # the store is on its host
        if self._rank == 0:  # the store goes with this process, and the others want the answer too
            self._done.wait(3 * self._period)
        return self._answer

    def _in_beats(self, seconds: float) -> int:
        return max(_BEATS_TO_JUDGE, math.ceil(seconds / self._period))

    def _run(self) -> None:
        store = None
        with suppress(RuntimeError):
            store = self._connect()
        for beat in itertools.count():
            if self._done.wait(self._period):
                return
            try:
                records = self._exchange(store, beat) if store is not None else {}
            except RuntimeError:
                store, records = None, {}  # torch logs a page for each failure
            if self._rank == 0 and store is not None:
                self._watch_all(records)
            else:
                self._watch_first(records.get(0))

    def _exchange(self, store: dist.Store, beat: int) -> dict[int, dict[str, Any]]:
        record = {"beat": beat, "collectives": _collectives_begun()}
        store.set(str(self._rank), json.dumps(record | {"asks": self._asks, "said": self._answer}))
        keys = [str(rank) for rank in range(len(self._hosts) if self._rank == 0 else 1)]
        if not store.check(keys):  # or `multi_get` would wait for a rank that has yet to begin
            keys = [key for key in keys if store.check([key])]
        values = store.multi_get(keys) if keys else []
        return {int(key): json.loads(value) for key, value in zip(keys, values, strict=True)}

    def _watch_first(self, record: dict[str, Any] | None) -> None:
        first = self._beats[0]
        first.read(record["beat"] if record else first.value)
        self._beats_since_asked += self._asks
        if record and record["said"]:
            self._settle(record["said"])
        elif min(first.readings, self._beats_since_asked) >= _BEATS_TO_JUDGE:
            self._settle(self._silent([0]))
        # One voice is enough, from another host if there is one.
        deputy = next((r for r, host in enumerate(self._hosts) if host != self._hosts[0]), 1)
        if self._rank == deputy and first.readings == self._silent_after:
            self._warn(self._silent([0]))

    def _watch_all(self, records: dict[int, dict[str, Any]]) -> None:
        for rank in range(len(self._hosts)):
            self._beats[rank].read(records.get(rank, {}).get("beat"))
            self._collectives[rank].read(records.get(rank, {}).get("collectives", []))
        self._beats_since_asked += any(record["asks"] for record in records.values())
        if self._beats_since_asked > _BEATS_TO_JUDGE:
            found = self._find(_BEATS_TO_JUDGE - 1, 0)
            self._settle(found or "Every rank still answers, so look at the network.")
        else:
            self._warn(self._find(self._silent_after, self._stuck_after))

    def _find(self, silent_after: int, stuck_after: int) -> str:
        if silent := [r for r, beats in enumerate(self._beats) if beats.readings >= silent_after]:
            return self._silent(silent)
        fewest = min(each.value for each in self._collectives)
        behind = [r for r, each in enumerate(self._collectives) if each.value == fewest]
        stuck = [r for r in behind if self._collectives[r].readings >= stuck_after]
        if stuck and len(behind) < len(self._hosts):
            return f"Alive, but keeping the others waiting: {self._named(stuck)}."
        return ""

    def _silent(self, ranks: Sequence[int]) -> str:
        return f"No sign of life from {self._named(ranks)}."

    def _named(self, ranks: Sequence[int]) -> str:
        by_host: dict[str, list[str]] = {}
        for rank in ranks:
            by_host.setdefault(self._hosts[rank], []).append(str(rank))
        names = [f"rank{'s' * (len(r) > 1)} {', '.join(r)} on {h}" for h, r in by_host.items()]
        more = len(names) - _MOST_NAMED
        return "; ".join(names[:_MOST_NAMED]) + (f" and {more} more hosts" if more > 0 else "")

    def _settle(self, answer: str) -> None:
        """The first answer stays: after it, the ranks that are well leave too."""
        self._answer = self._answer or answer
        self._answered.set()

    def _warn(self, finding: str) -> None:
        if self._answer or finding == self._warning:
            return
        if finding:
            log.warning("%s", finding)
        else:
            log.info("All ranks are back.")
        self._warning = finding


def _collectives_begun() -> list[int]:
    """Those of the whole job first. A rank that hangs has begun fewer than those who wait."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    counts = []
    for group in groups:
        with suppress(RuntimeError):  # a user's own group may have a back end that does not count
            counts.append(group._get_sequence_number_for_group())
    return [sum(counts[:1]), sum(counts[1:])]
