"""What a run sees at each step, as a function of (seed, optimizer step, slot) and nothing else."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

STEPS_PER_BUCKET_WINDOW = 32
_MAX_REPLACEMENTS = 1000


class _Stream(IntEnum):
    ITEMS = 1
    BUCKET_ORDER = 2
    REPLACEMENTS = 3
    FEATURES = 4
    RECYCLES = 5


class Pool:
    """The chains, or whole complexes, of one set with their chances of being drawn."""

    def __init__(self, weights: Float[np.ndarray, " items"], lengths: Int[np.ndarray, " items"]):
        self.lengths = lengths
        self._cumulative = np.cumsum(weights, dtype=np.float64)

    def __len__(self) -> int:
        return len(self.lengths)

    def pick(self, uniform: float) -> int:
        item = np.searchsorted(self._cumulative, uniform * self._cumulative[-1], side="right")
        return min(int(item), len(self) - 1)


class Draw(NamedTuple):
    pool: int
    item: int


class Schedule:
    """Draws with replacement from `pools`: the training set, then any distillation set."""

    def __init__(
        self,
        pools: Sequence[Pool],
        seed: int,
        global_batch: int,
        distillation_prob: float = 0.0,
        bucket_by_length: bool = False,
    ):
        self.pools = pools
        self.seed = seed % 2**64
        self.global_batch = global_batch
        self.distillation_prob = distillation_prob if len(pools) > 1 else 0.0
        self.bucket_by_length = bucket_by_length
        self._window: tuple[int, list[list[Draw]]] | None = None

    def draws(self, step: int) -> list[Draw]:
        """The global batch of a step, by slot."""
        if not self.bucket_by_length:
            return self._independent_draws(step)
        window, position = divmod(step, STEPS_PER_BUCKET_WINDOW)
        if self._window is None or self._window[0] != window:
            self._window = (window, self._bucketed_draws(window))
        return self._window[1][position]

    def replacements(self, step: int, slot: int, failed: Draw) -> Iterator[Draw]:
        """Other items to try in a slot, each once: some by weight, then evenly."""
        rng = self._rng(_Stream.REPLACEMENTS, step, slot)
        pool = self.pools[failed.pool]
        weighted = [pool.pick(uniform) for uniform in rng.random(16)]
        even = rng.choice(len(pool), min(len(pool), _MAX_REPLACEMENTS), replace=False).tolist()
        for item in dict.fromkeys(weighted + even):
            if item != failed.item:
                yield Draw(failed.pool, item)

    def feature_seed(self, step: int, slot: int) -> int:
        return int(self._rng(_Stream.FEATURES, step, slot).integers(2**63))

    def recycles(self, step: int, most: int) -> int:
        """One draw for the whole step, so that no rank waits for another."""
        return int(self._rng(_Stream.RECYCLES, step).integers(most + 1))

    def _independent_draws(self, step: int) -> list[Draw]:
        draws = []
        for which, uniform in self._rng(_Stream.ITEMS, step).random((self.global_batch, 2)):
            pool = int(which < self.distillation_prob)
            draws.append(Draw(pool, self.pools[pool].pick(uniform)))
        return draws

    def _bucketed_draws(self, window: int) -> list[list[Draw]]:
        """The same draws as without bucketing, regrouped by length within a window of steps."""
        steps = range(window * STEPS_PER_BUCKET_WINDOW, (window + 1) * STEPS_PER_BUCKET_WINDOW)
        draws = [draw for step in steps for draw in self._independent_draws(step)]
        draws.sort(key=lambda draw: self.pools[draw.pool].lengths[draw.item])
        starts = self._rng(_Stream.BUCKET_ORDER, window).permutation(len(steps)) * self.global_batch
        return [draws[start : start + self.global_batch] for start in starts]

    def _rng(self, stream: _Stream, *position: int) -> np.random.Generator:
        key = (int(stream), *position)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
