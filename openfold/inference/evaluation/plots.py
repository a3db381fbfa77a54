"""Plots of an evaluation: how each score is spread, and one set against its baseline."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from openfold.inference.evaluation.scoring import Score
from openfold.inference.evaluation.statistics import Comparison, item_values, metrics_of
from openfold.reports.figures import render_png
from openfold.reports.style import BLUE, CHAIN_COLOURS, GREY, INK, RED
from openfold.reports.text import one_line

_PLOTTED = {
    ("chains", "lddt_ca"): "lDDT-Cα",
    ("chains", "tm_score"): "TM-score",
    ("chains", "gdt_ts"): "GDT-TS",
    ("chains", "rmsd"): "RMSD (Å)",
    ("interfaces", "dockq"): "DockQ",
    ("interfaces", "interface_lddt_ca"): "Interface lDDT-Cα",
}
_MOST_BARS = 10
_LONGEST_LABEL = 30


def spread_plot(title: str, sets: Mapping[str, Sequence[Score]]) -> bytes:
    """A panel for each main metric, with a dot for each item of each set and a bar at the mean."""
    every = [score for scores in sets.values() for score in scores]
    shown = [key for key in metrics_of(every) if key in _PLOTTED]
    labels = [_end_of(label) for label in sets]

    def draw(figure: Figure) -> None:
        for axes, key in zip(figure.subplots(1, len(shown)), shown, strict=True):
            for place, (scores, colour) in enumerate(zip(sets.values(), cycle(CHAIN_COLOURS))):
                if values := list(item_values(scores, *key).values()):
                    jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(values))
                    axes.scatter(place + jitter, values, s=16, color=colour, alpha=0.6, linewidth=0)
                    axes.hlines(np.mean(values), place - 0.32, place + 0.32, color=INK)
            axes.set_xticks(range(len(sets)), labels, rotation=40, ha="right")
            axes.set(title=_PLOTTED[key], xlim=(-0.6, len(sets) - 0.4))
            axes.set_ylim(0, 1.1 * axes.dataLim.ymax + 0.1 if key[1] == "rmsd" else 1.02)

    return render_png(draw, title, (max(1.9, 0.4 * len(sets)) * len(shown), 4.2))


def comparison_plot(title: str, comparisons: Sequence[Comparison]) -> bytes:
    """For each comparison, the items against the baseline and those that lost most."""

    def draw(figure: Figure) -> None:
        rows = figure.subplots(len(comparisons), 2, squeeze=False)
        for (left, right), comparison in zip(rows, comparisons, strict=True):
            _draw_pairs(left, comparison)
            _draw_losses(right, comparison)

    return render_png(draw, title, (8.4, 3.9 * len(comparisons)))


def _end_of(label: str) -> str:
    label = label.removesuffix(".safetensors")
    return label if len(label) <= _LONGEST_LABEL else f"...{label[3 - _LONGEST_LABEL :]}"


def _draw_pairs(axes: Axes, comparison: Comparison) -> None:
    label = _PLOTTED[comparison.level, comparison.metric]
    colours = np.where(comparison.differences < 0, RED, BLUE).tolist()
    axes.axline((0, 0), slope=1, color=GREY, linewidth=1, zorder=0)
    axes.scatter(comparison.baseline, comparison.values, s=20, c=colours, alpha=0.7, linewidth=0)
    limits = (max(min(comparison.baseline.min(), comparison.values.min()) - 0.05, 0), 1.01)
    axes.set(xlim=limits, ylim=limits, xlabel=f"{label} of the baseline", ylabel=label)
    if comparison.source:
        axes.set_ylabel(f"{label} of {_end_of(comparison.source)}")
    axes.set_title(f"Mean change {comparison.differences.mean():+.3f}: {comparison.verdict}")


def _draw_losses(axes: Axes, comparison: Comparison) -> None:
    worst = np.argsort(comparison.differences, kind="stable")[:_MOST_BARS]
    changes = comparison.differences[worst]
    axes.barh(range(len(worst)), changes, color=np.where(changes < 0, RED, BLUE).tolist())
    axes.set_yticks(range(len(worst)), [one_line(str(comparison.items[i]), 28) for i in worst])
    axes.axvline(0, color=INK, linewidth=1)
    axes.set(ylim=(_MOST_BARS - 0.4, -0.6), title=f"The {comparison.level} that fared worst")
    axes.set_xlabel(f"Change in {_PLOTTED[comparison.level, comparison.metric]}")
