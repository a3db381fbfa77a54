"""`evaluation.json`: what was scored, on what, and with which result."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import openfold
from openfold.files import write_json
from openfold.inference.evaluation.results import Evaluation, roles_of
from openfold.inference.evaluation.statistics import Comparison
from openfold.inference.evaluation.verdicts import describe_verdict

RECORD_FORMAT = 1
RECORD_NAME = "evaluation.json"


def write_record(
    folder: Path,
    evaluations: Sequence[Evaluation],
    comparisons: Sequence[Comparison],
    inputs: Mapping[str, Any],
) -> None:
    """The last of several evaluations is the baseline."""
    sets = [
        {
            "set": role,
            "source": evaluation.label,
            "path": str(evaluation.source.resolve()),
            "weights": evaluation.weights,
            "settings": evaluation.settings,
            "failures": evaluation.failures,
            "verdict": describe_verdict(evaluation, evaluations[-1], comparisons) or None,
        }
        for role, evaluation in zip(roles_of(evaluations), evaluations, strict=True)
    ]
    header = {"openfold_format": RECORD_FORMAT, "openfold_version": openfold.__version__}
    write_json(folder / RECORD_NAME, header | {"inputs": dict(inputs), "sets": sets})
