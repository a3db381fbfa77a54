"""A whole evaluation: score, compare with a baseline, write the tables and print the result."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from openfold.errors import InputError
from openfold.inference.evaluation import verdicts
from openfold.inference.evaluation.clusters import clusters_by_identity
from openfold.inference.evaluation.record import write_record
from openfold.inference.evaluation.results import Evaluation, write_results
from openfold.inference.evaluation.scoring import Score
from openfold.inference.evaluation.statistics import Comparison, compare, unpaired_chains
from openfold.reports.labels import distinct_labels
from openfold.settings.baseline import listed

logger = logging.getLogger(__name__)


def evaluate_and_report(
    evaluate: Callable[[Path], Evaluation],
    scored: Path | Sequence[Path],
    baseline: Path | None,
    output_dir: Path,
    cluster: Callable[[Sequence[Score]], Mapping[str, int]] = clusters_by_identity,
    inputs: Mapping[str, Any] | None = None,
) -> None:
    """Compare each of `scored` with `baseline`, or else with the first. `inputs` are recorded."""
    paths = [scored] if isinstance(scored, Path) else list(scored)
    paths = [baseline, *paths] if baseline else paths
    output_dir.mkdir(parents=True, exist_ok=True)

    first, *others = _evaluate_each(evaluate, paths)
    evaluations = [*(evaluation for evaluation in others if evaluation.scores), first]
    comparisons: list[Comparison] = []
    if len(evaluations) > 1:
        clusters = cluster([score for evaluation in evaluations for score in evaluation.scores])
        comparisons = [c for each in evaluations[:-1] for c in _compare(each, first, clusters)]
    write_results(output_dir, evaluations, comparisons)
    write_record(output_dir, evaluations, comparisons, inputs or {})
    print(verdicts.describe_sources(evaluations))
    print(verdicts.describe_results(evaluations, comparisons))
    print(f"\nTables and plots are in {output_dir}")
    for evaluation in evaluations[:-1]:
        if verdict := verdicts.describe_verdict(evaluation, first, comparisons):
            print(verdict)
    _raise_for_gaps(first, others, comparisons)


def _evaluate_each(evaluate: Callable[[Path], Evaluation], paths: list[Path]) -> list[Evaluation]:
    labels = distinct_labels([Path(os.path.abspath(path)) for path in paths])
    evaluations = []
    for path, label in zip(paths, labels, strict=True):
        evaluations.append(replace(evaluate(path), label=label))
        if not evaluations[0].scores:
            raise InputError(f"nothing of {path} could be scored")
    return evaluations


def _compare(
    evaluation: Evaluation, baseline: Evaluation, clusters: Mapping[str, int]
) -> list[Comparison]:
    pair = f"{evaluation.label} and {baseline.label}"
    if unpaired := unpaired_chains(evaluation.scores, baseline.scores):
        names = ", ".join(map(str, unpaired))
        logger.warning("Scored for only one of %s, and so not compared: %s", pair, names)
    ours, theirs = evaluation.settings or {}, baseline.settings or {}
    if differing := {k: (v, theirs[k]) for k, v in ours.items() if theirs.get(k, v) != v}:
        logger.warning(
            "%s predict with different settings, which may explain a change. --set gives "
            "them the same:%s",
            *(pair, listed(differing, "{} and {}")),
        )
    comparisons = compare(evaluation.scores, baseline.scores, clusters)
    return [replace(comparison, source=evaluation.label) for comparison in comparisons]


def _raise_for_gaps(
    first: Evaluation, others: Sequence[Evaluation], comparisons: Sequence[Comparison]
) -> None:
    if empty := [str(evaluation.source) for evaluation in others if not evaluation.scores]:
        raise InputError(f"nothing of {', '.join(empty)} could be scored")
    if failures := sorted({name for each in (first, *others) for name in each.failures}):
        raise InputError(f"the scores leave out {len(failures)} that failed: {', '.join(failures)}")
    for evaluation in others:
        if all(comparison.source != evaluation.label for comparison in comparisons):
            raise InputError(f"{evaluation.source} and {first.source} have no target in common")
