"""Plots of one prediction: pLDDT, predicted aligned error and MSA coverage."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from openfold.np.prediction import Prediction
from openfold.np.residue_constants import restypes_with_x_and_gap
from openfold.reports.figures import render_png
from openfold.reports.style import INK, PLDDT_BANDS, RED
from openfold.reports.text import one_line

_GAP = restypes_with_x_and_gap.index("-")
_LARGEST_PAE = 31.75
_MOST_IMAGE_ROWS = 1000  # more than a plot has pixels
_WIDE, _SQUARE = (6.4, 3.0), (5.2, 4.5)


def confidence_plots(name: str, prediction: Prediction) -> dict[str, bytes]:
    """PNG images by kind: "plddt", and "pae" and "coverage" where there is something to show."""
    name, borders = one_line(name, 30), chain_borders(prediction)
    plots: list[tuple[str, str, Callable[..., None], np.ndarray, tuple[float, float]]] = [
        ("plddt", "confidence per residue", _draw_plddt, prediction.plddt, _WIDE)
    ]
    if prediction.pae is not None:
        plots.append(("pae", "predicted aligned error", draw_pae, prediction.pae, _SQUARE))
    if prediction.msa is not None and len(prediction.msa):
        plots.append(("coverage", "MSA coverage", draw_coverage, prediction.msa, _WIDE))
    return {
        kind: render_png(
            partial(draw, values, prediction.chain_ids, borders), f"{name}: {what}", size
        )
        for kind, what, draw, values, size in plots
    }


def chain_borders(prediction: Prediction) -> np.ndarray:
    """Where chains begin and end, on an axis that has the first residue at 1."""
    lengths = np.bincount(prediction.chain_index)
    return np.concatenate([[0], lengths.cumsum()]) + 0.5


def _draw_plddt(
    plddt: np.ndarray, chain_ids: tuple[str, ...], borders: np.ndarray, figure: Figure
) -> None:
    axes = figure.subplots()
    for band in PLDDT_BANDS:
        axes.axhspan(band.low, band.high, color=band.colour, alpha=0.16, linewidth=0)
    for residues in np.split(np.arange(len(plddt)), borders[1:-1].astype(int)):
        axes.plot(residues + 1, plddt[residues], color=INK, linewidth=1.2)
    axes.set(ylim=(0, 100), yticks=[0, 25, 50, 70, 90, 100], ylabel="pLDDT")
    _mark_chains(axes, chain_ids, borders)


def draw_pae(
    pae: np.ndarray, chain_ids: tuple[str, ...], borders: np.ndarray, figure: Figure
) -> None:
    axes = figure.subplots()
    stride = math.ceil(len(pae) / _MOST_IMAGE_ROWS)
    start, end = borders[0], borders[-1]
    image = axes.imshow(
        pae[::stride, ::stride],
        cmap="Greens_r",
        vmin=0,
        vmax=max(_LARGEST_PAE, float(pae.max())),
        extent=(start, end, end, start),
    )
    for border in borders[1:-1]:
        axes.axhline(border, color=INK, linewidth=1)
    _mark_chains(axes, chain_ids, borders)
    axes.set(xlabel="Scored residue", ylabel="Aligned residue")
    axes.spines[:].set_visible(True)
    figure.colorbar(image, label="Expected position error (Å)", shrink=0.85)


def draw_coverage(
    msa: np.ndarray, chain_ids: tuple[str, ...], borders: np.ndarray, figure: Figure
) -> None:
    """A row for each sequence, coloured by identity, under the depth at each residue."""
    axes = figure.subplots()
    covered = msa != _GAP
    identity = ((msa == msa[0]) & covered).sum(1) / covered.sum(1).clip(min=1)
    # Rows that cover the same chains stay together, so that paired rows stand out.
    chains_covered = np.logical_or.reduceat(covered, borders[:-1].astype(int), axis=1)
    order = np.lexsort((identity, *chains_covered.T[::-1], chains_covered.sum(1)))
    shown = order[np.linspace(0, len(msa) - 1, min(len(msa), _MOST_IMAGE_ROWS)).astype(int)]
    image = axes.imshow(
        np.where(covered[shown], identity[shown, None].astype(np.float32), np.nan),
        cmap="YlGnBu",
        vmin=0,
        vmax=1,
        aspect="auto",
        origin="lower",
        interpolation="nearest",
        extent=(borders[0], borders[-1], 0, len(msa)),
    )
    axes.plot(np.arange(msa.shape[1]) + 1, covered.sum(0), color=RED, linewidth=1.4)
    axes.set(ylim=(0, len(msa) * 1.02), ylabel="Sequences")
    _mark_chains(axes, chain_ids, borders)
    figure.colorbar(image, label="Identity to the query")


def _mark_chains(axes: Axes, chain_ids: tuple[str, ...], borders: np.ndarray) -> None:
    axes.set(xlim=(borders[0], borders[-1]), xlabel="Residue")
    for axis in (axes.xaxis, axes.yaxis):
        if isinstance(locator := axis.get_major_locator(), MaxNLocator):
            locator.set_params(integer=True)
    if len(chain_ids) > 1:
        for border in borders[1:-1]:
            axes.axvline(border, color=INK, linewidth=1)
        top = axes.secondary_xaxis("top")
        top.set_xticks((borders[:-1] + borders[1:]) / 2, chain_ids)
        top.tick_params(length=0)
