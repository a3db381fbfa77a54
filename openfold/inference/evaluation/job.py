"""A whole evaluation: score, compare with a baseline, write the tables and print the result."""

import logging
from collections.abc import Callable
from pathlib import Path

from openfold.errors import InputError
from openfold.inference.evaluation import results
from openfold.inference.evaluation.results import Evaluation
from openfold.inference.evaluation.statistics import Comparison, compare, unpaired_chains

logger = logging.getLogger(__name__)


def evaluate_and_report(
    evaluate: Callable[[Path], Evaluation], scored: Path, baseline: Path | None, output_dir: Path
) -> None:
    # Found now, not after hours of prediction.
    if baseline and not baseline.exists():
        raise InputError(f"--baseline {baseline}: no such file or folder")
    output_dir.mkdir(parents=True, exist_ok=True)

    paths = [scored, baseline] if baseline else [scored]
    evaluations = [evaluate(path) for path in paths]
    for evaluation in evaluations:
        if not evaluation.scores:
            raise InputError(f"nothing of {evaluation.source} could be scored")
    comparisons = _compare(*evaluations) if baseline else []
    results.write_results(output_dir, evaluations, comparisons)
    if comparisons:
        print(results.describe_comparisons(comparisons))
    else:
        print(results.describe_means(evaluations[0].scores))
    print(f"\nTables and plots are in {output_dir}")

    if failures := sorted({name for evaluation in evaluations for name in evaluation.failures}):
        raise InputError(f"the scores leave out {len(failures)} that failed: {', '.join(failures)}")
    if baseline and not comparisons:
        raise InputError(f"{paths[0]} and {baseline} have no target in common")


def _compare(evaluation: Evaluation, baseline: Evaluation) -> list[Comparison]:
    if unpaired := unpaired_chains(evaluation.scores, baseline.scores):
        names = ", ".join(map(str, unpaired))
        logger.warning("Scored on one side only, and so not compared: %s", names)
    return compare(evaluation.scores, baseline.scores)
