"""Means of scores, and the paired difference between two sets with its bootstrap interval."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from openfold.inference.evaluation.scoring import CHAINS, LEVELS, Item, Score

_RESAMPLES = 10_000
_LOWER_IS_BETTER = frozenset({"rmsd", "irmsd", "lrmsd"})


@dataclass(frozen=True)
class Comparison:
    """One metric on the items that both sets scored. `low` and `high` bound a 95% interval."""

    level: str
    metric: str
    items: list[Item]
    values: np.ndarray
    baseline: np.ndarray
    low: float
    high: float

    @property
    def differences(self) -> np.ndarray:
        return self.values - self.baseline

    @property
    def verdict(self) -> str:
        if np.isnan(self.low):
            return "too few to tell"
        if self.low <= 0 <= self.high:
            return "no clear change"
        return "better" if (self.low > 0) != (self.metric in _LOWER_IS_BETTER) else "WORSE"


def metrics_of(scores: Sequence[Score]) -> Iterator[tuple[str, str]]:
    """Each (level, metric) that was scored."""
    for level in LEVELS:
        first = next((score for score in scores if score.level == level), None)
        yield from ((level, metric) for metric in (first.metrics if first else ()))


def item_values(scores: Sequence[Score], level: str, metric: str) -> dict[Item, float]:
    """Several predictions of one item count once, by their mean."""
    values = defaultdict(list)
    for score in scores:
        if score.level == level and np.isfinite(score.metrics[metric]):
            values[score.item].append(score.metrics[metric])
    return {item: float(np.mean(repeats)) for item, repeats in values.items()}


def compare(scores: Sequence[Score], baseline: Sequence[Score]) -> list[Comparison]:
    comparisons = []
    for level, metric in metrics_of(scores):
        new, old = item_values(scores, level, metric), item_values(baseline, level, metric)
        if items := sorted(new.keys() & old.keys()):
            values, before = (np.array([side[item] for item in items]) for side in (new, old))
            interval = bootstrap_interval(values - before, _groups(scores, level, items))
            comparisons.append(Comparison(level, metric, items, values, before, *interval))
    return comparisons


def unpaired_chains(scores: Sequence[Score], baseline: Sequence[Score]) -> list[Item]:
    new, old = ({s.item for s in side if s.level == CHAINS} for side in (scores, baseline))
    return sorted(new ^ old)


def bootstrap_interval(differences: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The 95% percentile interval of the mean, resampling whole groups; NaN for a single group."""
    sums, sizes = np.bincount(groups, differences), np.bincount(groups)
    if len(sizes) < 2:
        return np.nan, np.nan
    generator = np.random.default_rng(0)
    means = []
    for _ in range(100):  # in parts, to bound the memory for a large set
        draws = generator.integers(len(sizes), size=(_RESAMPLES // 100, len(sizes)))
        means.append(sums[draws].sum(1) / sizes[draws].sum(1))
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)


def _groups(scores: Sequence[Score], level: str, items: Sequence[Item]) -> np.ndarray:
    """Number what succeeds or fails together: copies of a chain, or the parts of a complex."""
    keys = {
        score.item: score.sequences if level == CHAINS else score.target
        for score in scores
        if score.level == level
    }
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(keys[item], len(numbers)) for item in items])
