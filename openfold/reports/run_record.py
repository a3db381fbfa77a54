"""What a run's folder says of it, whether it is running, has failed or is from an older release."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from openfold.errors import InputError
from openfold.files import read_json
from openfold.reports.charts import short_number
from openfold.reports.history import Series, read_history
from openfold.reports.standing import Scored, Standing, read_dated_standing

logger = logging.getLogger(__name__)

UNKNOWN = "unknown"
# A killed run cannot say so, and stays "running" in its summary.
_LONGEST_SILENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class RunRecord:
    history: dict[str, Series]
    settings: dict[str, Any]  # by dotted key
    standing: Standing  # without a summary, what the history tells, with the status UNKNOWN
    written: datetime | None  # when the summary was
    origin: dict[str, Any]  # its starting weights and its last job's code, by dotted key

    @property
    def last_logged_step(self) -> int:
        return _last_step(self.history)

    @property
    def steps(self) -> str:
        step, planned = max(self.standing.step, self.last_logged_step), self.standing.last_step
        return f"{step:,} of {planned:,}" if planned else f"{step:,}"

    @property
    def outlook(self) -> str:
        """Of a running run: the time left, or for how long it has said nothing."""
        if self.standing.status != "running" or self.written is None:
            return ""
        if (silence := datetime.now(UTC) - self.written) > _LONGEST_SILENCE:
            return f"silent for {_duration(silence.total_seconds())}"
        left = self.standing.seconds_left
        return "" if left is None else f"about {_duration(left)} left"


def read_run(folder: Path, history: dict[str, Series] | None = None) -> RunRecord:
    """A file that cannot be read is left out, with a warning."""
    history = history or read_history(folder / "metrics.jsonl")
    settings: dict[str, Any] = {}
    dated = None
    try:
        if (path := folder / "config.json").is_file():
            settings = dict(dotted(read_json(path)))
    except InputError as error:
        logger.warning("The page leaves out the settings: %s", error)
    try:
        dated = read_dated_standing(folder)
    except InputError as error:
        logger.warning("The page leaves out the status: %s", error)
    standing, written = dated or (_standing_from(history), None)
    return RunRecord(history, settings, standing, written, _read_origin(folder / "origin.json"))


def _read_origin(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        content = read_json(path)
        found = {part: content["jobs"][-1][part] for part in ("code", "libraries")}
        if "init_weights" in content:
            weights = content["init_weights"]
            found["init_weights"] = weights and f"tensors {weights['tensors_sha256'][:12]}"
    except (InputError, LookupError, TypeError) as error:
        logger.warning("The page leaves out %s, which is not a run's origin (%s)", path, error)
        return {}
    return dict(dotted(found, ("origin",)))


def dotted(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from dotted(inner, (*keys, key))
    elif keys:
        yield ".".join(keys), value


def score_text(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 100 else short_number(value, digits=4)


def _last_step(history: dict[str, Series]) -> int:
    return int(max((series.steps[-1] for series in history.values()), default=0))


def _standing_from(history: dict[str, Series]) -> Standing:
    steps, values = history.get("val/lddt_ca", Series(np.empty(0), np.empty(0)))
    scores = [Scored(int(s), float(v)) for s, v in zip(steps, values, strict=True)]
    finite = [score for score in scores if math.isfinite(score.value)]
    return Standing(
        UNKNOWN,
        step=_last_step(history),
        last_step=0,
        start=scores[0] if scores and scores[0].step == 0 else None,
        best=max(finite, key=lambda score: score.value, default=None),
        last=scores[-1] if scores else None,
    )


def _duration(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 1 if size > 60 else None):g} {unit}"
    return f"{max(seconds, 0):.0f} s"
