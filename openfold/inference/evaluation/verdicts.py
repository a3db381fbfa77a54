"""What a job says of its sets: which they were, their tables, and whether each helped."""

from collections.abc import Sequence

import numpy as np

from openfold.inference.evaluation.results import (
    Evaluation,
    describe_comparisons,
    describe_means,
    headlines_of,
    roles_of,
)
from openfold.inference.evaluation.statistics import LEAST_CLUSTERS, Comparison
from openfold.reports.metric_names import title_of
from openfold.reports.text import aligned, one_line

_IN_A_SENTENCE = {
    "better": "is better than",
    "WORSE": "is WORSE than",
    "no clear change": "shows no clear change from",
}


def describe_sources(evaluations: Sequence[Evaluation]) -> str:
    rows = [
        [role, one_line(e.weights["file"]), f"sha256 {e.weights['sha256'][:12]}"]
        if e.weights
        else [role, one_line(str(e.source)), ""]
        for role, e in zip(roles_of(evaluations), evaluations, strict=True)
    ]
    return aligned([rows[-1], *rows[:-1]])


def describe_results(evaluations: Sequence[Evaluation], comparisons: Sequence[Comparison]) -> str:
    """A table for each set but the baseline: its comparisons or, without any, its means."""
    parts = []
    for evaluation in evaluations[:-1] or evaluations:
        own = [comparison for comparison in comparisons if comparison.source == evaluation.label]
        parts += ["", f"{evaluation.label}:"] if len(evaluations) > 2 else [""]
        parts.append(describe_comparisons(own) if own else describe_means(evaluation.scores))
    return "\n".join(parts)


def describe_verdict(
    evaluation: Evaluation, baseline: Evaluation, comparisons: Sequence[Comparison]
) -> str:
    """A sentence for each headline metric; none for the baseline itself."""
    ours, theirs = evaluation.label, baseline.label
    headlines = [c for c in headlines_of(comparisons) if c.source == ours]
    hashes = {e.weights and e.weights["tensors_sha256"] for e in (evaluation, baseline)}
    is_same = len(hashes) == 1 and None not in hashes
    if headlines and is_same and not any(c.differences.any() for c in headlines):
        return f"{ours} holds the same weights as {theirs}: there is no change."
    return "\n".join(_sentence(comparison, theirs) for comparison in headlines)


def _sentence(comparison: Comparison, baseline: str) -> str:
    before, after = comparison.baseline.mean(), comparison.values.mean()
    count, clusters = len(comparison.items), comparison.cluster_count
    change = (
        f"{title_of(comparison.metric)} went from {before:.3f} to {after:.3f} "
        f"({after - before:+.3f}) on {count} {comparison.level.removesuffix('s' * (count == 1))} "
        f"in {clusters} cluster{'s' * (clusters != 1)}"
    )
    if np.isnan(comparison.low):
        return (
            f"No verdict on {comparison.source} against {baseline}: {change}, and a verdict "
            f"takes {LEAST_CLUSTERS}."
        )
    return (
        f"{comparison.source} {_IN_A_SENTENCE[comparison.verdict]} {baseline}: {change}; "
        f"95% interval {comparison.low:+.3f} to {comparison.high:+.3f}."
    )
