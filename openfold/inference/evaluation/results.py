"""An evaluation's scores, written as tables and plots and told in a few lines."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from openfold.errors import InputError
from openfold.inference.evaluation.plots import comparison_plot, spread_plot
from openfold.inference.evaluation.scoring import CHAINS, INTERFACES, LEVELS, Score
from openfold.inference.evaluation.statistics import Comparison, item_values, metrics_of
from openfold.reports.figures import replace_image
from openfold.reports.text import one_line, write_csv

logger = logging.getLogger(__name__)

Row = dict[str, object]

_HEADLINES = ((CHAINS, "lddt_ca"), (INTERFACES, "dockq"))
_ROW_LABELS = ("target", "prediction", "chains", "predicted_chains", "residues")
_MOST_LOSSES_TOLD = 5


@dataclass
class Evaluation:
    """The scores of one set of weights or files, and why any target has none."""

    source: Path
    scores: list[Score] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    label: str = ""  # tells it from the others of its job
    weights: dict[str, str] | None = None  # the file and its hashes
    settings: dict[str, Any] | None = None  # those that a prediction depends on

    def __post_init__(self) -> None:
        self.label = self.label or one_line(str(self.source))

    def attempt(self, name: str, score: Callable[[], list[Score]]) -> None:
        """One bad target does not stop the others."""
        try:
            self.scores += score()
        except InputError as error:
            self.fail(name, str(error))

    def fail(self, name: str, reason: str) -> None:
        self.failures.append(name)
        logger.warning("%s", one_line(reason if name in reason else f"{name}: {reason}"))


def roles_of(evaluations: Sequence[Evaluation]) -> list[str]:
    """The column `set`."""
    others = len(evaluations) - 1
    return ["evaluated"] * others + ["baseline" if others else "evaluated"]


def write_results(
    folder: Path, evaluations: Sequence[Evaluation], comparisons: Sequence[Comparison]
) -> None:
    """Write every table and plot that applies, and remove those of an earlier run that do not.

    The last of several evaluations is the baseline.
    """
    sets = list(zip(roles_of(evaluations), evaluations, strict=True))
    tables = {level: _score_rows(sets, level) for level in LEVELS} | {
        "summary": [
            {"set": role} | row | {"source": evaluation.label}
            for role, evaluation in sets
            for row in _summary_rows(evaluation.scores)
        ],
        "comparison": [_comparison_row(comparison) for comparison in comparisons],
        "differences": [row for c in headlines_of(comparisons) for row in _difference_rows(c)],
    }
    for name, rows in tables.items():
        if rows:
            write_csv(folder / f"{name}.csv", list(rows[0]), rows)
        else:
            (folder / f"{name}.csv").unlink(missing_ok=True)

    *others, last = evaluations
    title = f"Against {last.label}" if others else last.label
    scores = {evaluation.label: evaluation.scores for evaluation in (last, *others)}
    replace_image(folder / "scores.png", spread_plot(title, scores))
    headlines = headlines_of(comparisons)
    replace_image(
        folder / "comparison.png", comparison_plot(title, headlines) if headlines else None
    )


def describe_means(scores: Sequence[Score]) -> str:
    lines = [f"{'':<11}{'metric':<19}{'count':>6}{'mean':>9}{'median':>9}"]
    layout = "{level:<11}{metric:<19}{count:>6}{mean:>9.3f}{median:>9.3f}"
    return "\n".join(lines + [layout.format(**row) for row in _summary_rows(scores)])


def describe_comparisons(comparisons: Sequence[Comparison]) -> str:
    head = f"{'':<11}{'metric':<19}{'count':>6}{'clusters':>9}{'baseline':>9}{'mean':>9}"
    lines = [f"{head}{'change':>9}  95% interval"]
    layout = "{level:<11}{metric:<19}{count:>6}{clusters:>9}{baseline:>9.3f}{mean:>9.3f}"
    layout += "{difference:>+9.3f}"
    for comparison in comparisons:
        interval = (
            "" if np.isnan(comparison.low) else f"{comparison.low:+.3f} to {comparison.high:+.3f}"
        )
        numbers = layout.format(**_comparison_row(comparison))
        lines.append(f"{numbers}  {interval:<18} {comparison.verdict}")
    for comparison in headlines_of(comparisons):
        worst = np.argsort(comparison.differences, kind="stable")[:_MOST_LOSSES_TOLD]
        if lost := [i for i in worst if comparison.differences[i] < 0]:
            lines += ["", f"The {comparison.level} that lost most {comparison.metric}:"]
            lines += [
                f"  {comparison.differences[i]:+.3f}  {comparison.baseline[i]:.3f} to "
                f"{comparison.values[i]:.3f}  {one_line(str(comparison.items[i]))}"
                for i in lost
            ]
    return "\n".join(lines)


def headlines_of(comparisons: Sequence[Comparison]) -> list[Comparison]:
    return [c for c in comparisons if (c.level, c.metric) in _HEADLINES]


def _score_rows(sets: Sequence[tuple[str, Evaluation]], level: str) -> list[Row]:
    return [
        {"set": role}
        | {label: getattr(score, label) for label in _ROW_LABELS}
        | score.metrics
        | {"source": evaluation.label}
        for role, evaluation in sets
        for score in evaluation.scores
        if score.level == level
    ]


def _summary_rows(scores: Sequence[Score]) -> list[Row]:
    return [
        {
            "level": level,
            "metric": metric,
            "count": len(values),
            "mean": np.mean(values),
            "median": np.median(values),
        }
        for level, metric in metrics_of(scores)
        if (values := list(item_values(scores, level, metric).values()))
    ]


def _comparison_row(comparison: Comparison) -> Row:
    return {
        "level": comparison.level,
        "metric": comparison.metric,
        "count": len(comparison.items),
        "baseline": comparison.baseline.mean(),
        "mean": comparison.values.mean(),
        "difference": comparison.differences.mean(),
        "low": comparison.low,
        "high": comparison.high,
        "verdict": comparison.verdict,
        "clusters": comparison.cluster_count,
        "source": comparison.source,
    }


def _difference_rows(comparison: Comparison) -> list[Row]:
    """The largest loss first."""
    return [
        {
            "metric": comparison.metric,
            **comparison.items[i]._asdict(),
            "baseline": comparison.baseline[i],
            "value": comparison.values[i],
            "difference": comparison.differences[i],
            "cluster": comparison.clusters[i] if comparison.clusters else "",
            "source": comparison.source,
        }
        for i in np.argsort(comparison.differences, kind="stable")
    ]
