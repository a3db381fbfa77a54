"""Layout of the line charts that `parts.html` draws as SVG.

Training redraws them as it goes, so they need no plotting library, and their size does not grow
with the run: a long series is shown as the mean and the range of each stretch of steps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from openfold.reports.history import Series

LEFT, RIGHT, TOP, BOTTOM = 54, 346, 8, 152  # of the plotting area, in a 360 by 176 box
MOST_POINTS = 150
_MOST_DOTS = 30
_LOG_SCALE_SPAN = 100  # ratio of largest to smallest value from which a loss is drawn in decades
_LARGEST_DRAWN = 1e100  # leaves room for sums and margins


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    last: str
    points: str
    band: str
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    logarithmic: bool
    not_finite: int
    not_finite_at: list[float]
    marked_at: float | None = None


class _Axis(NamedTuple):
    low: float
    high: float
    start: int
    end: int
    logarithmic: bool = False

    def place(self, values: np.ndarray) -> np.ndarray:
        scaled = np.log10(values) if self.logarithmic else values
        share = (scaled - self.low) / (self.high - self.low)
        return (self.start + share * (self.end - self.start)).round(1)

    def ticks(self, smallest_step: float = 0) -> list[tuple[float, str]]:
        rough = max((self.high - self.low) / 5, smallest_step, float(self.logarithmic))
        decade = 10.0 ** math.floor(math.log10(rough))
        step = next(decade * m for m in (1, 2, 5, 10) if decade * m >= rough * 0.999)
        values = step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        values = 10**values if self.logarithmic else values
        labels = [short_number(value, digits=4) for value in values]
        return list(zip(self.place(values).tolist(), labels, strict=True))


def line_chart(
    title: str,
    curves: list[tuple[str, str, Series]],
    last_step: float,
    may_use_log: bool = False,
    marked_step: float | None = None,
) -> Chart:
    """A chart of (label, colour, series) curves from step 0 to `last_step`."""
    drawn = [np.abs(series.values) < _LARGEST_DRAWN for *_, series in curves]
    pairs = list(zip(curves, drawn, strict=True))
    values = np.concatenate([series.values[kept] for (*_, series), kept in pairs])
    lost = np.concatenate([series.steps[~kept] for (*_, series), kept in pairs])
    x = _Axis(0, max(last_step, marked_step or 0, 1), LEFT, RIGHT)
    y = _value_axis(values, may_use_log)
    return Chart(
        title=title,
        lines=[_line(*curve, kept, x, y) for curve, kept in pairs],
        x_ticks=x.ticks(smallest_step=1),
        y_ticks=y.ticks() if len(values) else [],
        logarithmic=y.logarithmic,
        not_finite=len(lost),
        not_finite_at=np.unique(x.place(lost).round()).tolist(),
        marked_at=None if marked_step is None else float(x.place(np.array(marked_step, float))),
    )


def constant_value(curves: list[Series]) -> float | None:
    """The one finite value that all the curves keep to, but for the rounding of their means."""
    values = np.concatenate([np.empty(0), *(series.values for series in curves)])
    if not len(values) or not (np.abs(values) < _LARGEST_DRAWN).all():
        return None
    return float(values[-1]) if np.allclose(values, values[-1], rtol=1e-6, atol=0) else None


def short_number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return "not finite"
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value + 0:.{digits}g}".replace("e-0", "e-").replace("e+", "e")


def _value_axis(values: np.ndarray, may_use_log: bool) -> _Axis:
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    logarithmic = may_use_log and low > 0 and high > _LOG_SCALE_SPAN * low
    if logarithmic:
        low, high = math.log10(low), math.log10(high)
    size = max(abs(low), abs(high))
    margin = max(0.05 * (high - low), 0.01 * size) if size > 1 / _LARGEST_DRAWN else 1.0
    floor = -math.inf if logarithmic or low < 0 else 0.0
    return _Axis(max(low - margin, floor), high + margin, BOTTOM, TOP, logarithmic)


def _line(label: str, colour: str, series: Series, kept: np.ndarray, x: _Axis, y: _Axis) -> Line:
    steps, values, band = series.steps[kept], series.values[kept], ""
    if len(steps) > MOST_POINTS:
        starts = np.linspace(0, len(steps), MOST_POINTS, endpoint=False).astype(int)
        counts = np.diff(starts, append=len(steps))
        steps = np.add.reduceat(steps, starts) / counts
        lowest, highest = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        values = np.add.reduceat(values, starts) / counts
        band = _points(x.place(np.r_[steps, steps[::-1]]), y.place(np.r_[lowest, highest[::-1]]))
    xs, ys = x.place(steps), y.place(values)
    dots = list(zip(xs.tolist(), ys.tolist(), strict=True)) if len(xs) <= _MOST_DOTS else []
    return Line(label, colour, short_number(series.values[-1]), _points(xs, ys), band, dots)


def _points(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))
