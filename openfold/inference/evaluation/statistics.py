"""Means of scores, and the paired difference between two sets with its bootstrap interval."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, stdtrit

from openfold.inference.evaluation.clusters import clusters_by_identity
from openfold.inference.evaluation.scoring import CHAINS, LEVELS, Item, Score

# With fewer, chance alone moves all of them the same way more often than once in twenty times.
LEAST_CLUSTERS = 6
_RESAMPLES = 10_000
_LOWER_IS_BETTER = frozenset({"rmsd", "irmsd", "lrmsd"})


@dataclass(frozen=True)
class Comparison:
    """One metric on the items that both sets scored.

    `low` and `high` bound a 95% interval, and are NaN where the clusters are too few for one.
    """

    level: str
    metric: str
    items: list[Item]
    values: np.ndarray
    baseline: np.ndarray
    low: float
    high: float
    clusters: Sequence[int] = ()  # of each item
    source: str = ""  # the label of the set that `values` are from

    @property
    def cluster_count(self) -> int:
        return len(set(self.clusters))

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


def compare(
    scores: Sequence[Score], baseline: Sequence[Score], clusters: Mapping[str, int] | None = None
) -> list[Comparison]:
    """`clusters` numbers the true sequences; by default they are clustered by identity."""
    clusters = clusters or clusters_by_identity(scores)
    comparisons = []
    for level, metric in metrics_of(scores):
        new, old = item_values(scores, level, metric), item_values(baseline, level, metric)
        if items := sorted(new.keys() & old.keys()):
            values, before = (np.array([side[item] for item in items]) for side in (new, old))
            groups, interval = _groups(scores, level, items, clusters), (np.nan, np.nan)
            if len(set(groups)) >= LEAST_CLUSTERS:
                interval = bootstrap_interval(values - before, np.array(groups))
            comparisons.append(Comparison(level, metric, items, values, before, *interval, groups))
    return comparisons


def unpaired_chains(scores: Sequence[Score], baseline: Sequence[Score]) -> list[Item]:
    new, old = ({s.item for s in side if s.level == CHAINS} for side in (scores, baseline))
    return sorted(new ^ old)


def bootstrap_interval(differences: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the mean, resampling whole groups; NaN for a single group.

    Plain percentiles are too narrow for few groups, so they are expanded (Hesterberg, 2015).
    """
    sums, sizes = np.bincount(groups, differences), np.bincount(groups)
    if len(sizes) < 2:
        return np.nan, np.nan
    generator = np.random.default_rng(0)
    means = []
    for _ in range(100):  # in parts, to bound the memory for a large set
        draws = generator.integers(len(sizes), size=(_RESAMPLES // 100, len(sizes)))
        means.append(sums[draws].sum(1) / sizes[draws].sum(1))
    freedom = len(sizes) - 1
    tail = ndtr(np.sqrt(len(sizes) / freedom) * stdtrit(freedom, 0.025))
    low, high = np.quantile(means, [tail, 1 - tail])
    return float(low), float(high)


def _groups(
    scores: Sequence[Score], level: str, items: Sequence[Item], clusters: Mapping[str, int]
) -> list[int]:
    """Number what succeeds or fails together: related chains, or entries of the same families.

    One family in common does not join two entries, or all antibody complexes would count as one.
    """
    families: dict[object, set[int]] = defaultdict(set)
    for score in scores:
        if score.level == level:
            owner = score.item if level == CHAINS else score.target
            families[owner].update(clusters[sequence] for sequence in score.sequences)
    keys = (frozenset(families[item if level == CHAINS else item.target]) for item in items)
    numbers: dict[frozenset[int], int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
