"""The validation chains on a run's page: their table, structures and confidence.

Each part has a limit, so that the page does not grow with the validation set.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from openfold.reports.metric_names import title_of
from openfold.reports.text import one_line
from openfold.reports.validated import ValidatedChain
from openfold.reports.viewer import View, superposed_view

MOST_ROWS = 200
MOST_STRUCTURES = 24
MOST_RESIDUES = 3000  # of all structures; the first is shown whatever its size
MOST_DOTS = 1000
_LONGEST_NAME = 120
_DECIMALS = {"length": 0, "lddt_ca": 3, "plddt": 1, "dockq": 3, "alignment_rmsd": 1, "gdt_ts": 3}

_T = TypeVar("_T")


class _Row(NamedTuple):
    name: str
    cells: list[str]
    scene: int | None  # which structure of the 3D view is this chain's


class _Table(NamedTuple):
    columns: list[str]
    rows: list[_Row]
    total: int


class _Scatter(NamedTuple):
    title: str
    dots: list[tuple[float, float, str]]  # true lDDT and pLDDT from 0 to 100, and a name
    note: str


def structure_choices(chains: Sequence[ValidatedChain]) -> dict[int, View]:
    """The views that fit on the page, by place in `chains`, from the worst to the best."""
    ranked = _worst_first(chains)
    held = [i for i in ranked if chains[i].predicted is not None or chains[i].true is not None]
    held = _spread(held, MOST_STRUCTURES)
    views: dict[int, View] = {}
    residues = 0
    # From both ends inwards: where not all fit, the worst and the best are among those that do.
    for place in sorted(held, key=lambda i: min(held.index(i), held[::-1].index(i))):
        chain = chains[place]
        length = max(len(p.aatype) for p in (chain.predicted, chain.true) if p is not None)
        if views and residues + length > MOST_RESIDUES:
            continue
        if view := superposed_view(chain.predicted, chain.true):
            views[place] = view | {"name": one_line(chain.name, _LONGEST_NAME)}
            residues += length
    return {place: views[place] for place in held if place in views}


def chain_table(chains: Sequence[ValidatedChain], drawn: list[int], metric: str) -> _Table | None:
    """Worst first. `drawn` are the places of the chains that the 3D view offers, in its order."""
    if not chains:
        return None
    decimals = _DECIMALS | {metric: _DECIMALS.get(metric, 3)}
    keys = [key for key in decimals if any(math.isfinite(_value(c, key)) for c in chains)]
    ranked = _worst_first(chains)
    listed = {*ranked[: MOST_ROWS // 2], *ranked[-MOST_ROWS // 2 :], *drawn}
    rows = [
        _Row(
            one_line(chains[place].name, _LONGEST_NAME),
            [_cell(_value(chains[place], key), decimals[key]) for key in keys],
            drawn.index(place) if place in drawn else None,
        )
        for place in ranked
        if place in listed
    ]
    return _Table(["Length" if k == "length" else title_of(k) for k in keys], rows, len(chains))


def confidence_scatters(chains: Sequence[ValidatedChain], views: Sequence[View]) -> list[_Scatter]:
    by_chain = [
        (100 * _value(chain, "lddt_ca"), _value(chain, "plddt"), chain.name)
        for chain in (chains[place] for place in _worst_first(chains))
    ]
    by_residue = [
        (lddt, plddt, "")
        for view in views
        for _, _, plddt, _, _, lddt in view["models"][-1]["residues"]
        if lddt is not None and plddt is not None
    ]
    found = (_scatter("Each chain", by_chain), _scatter("Each residue in 3D", by_residue))
    return [scatter for scatter in found if scatter is not None]


def _scatter(title: str, dots: list[tuple[float, float, str]]) -> _Scatter | None:
    if not (dots := [dot for dot in dots if 0 <= dot[0] <= 100.01 and 0 <= dot[1] <= 100.01]):
        return None
    true, claimed = np.array([dot[:2] for dot in dots]).T
    excess = (claimed - true).mean()
    note = f"pLDDT is {abs(excess):.1f} too {'high' if excess > 0 else 'low'} on average"
    if len(dots) > 2 and min(np.ptp(true), np.ptp(claimed)) > 0.1:  # or it is rounding
        note += f"; r = {np.corrcoef(true, claimed)[0, 1]:.2f}"
    shown = [(round(x, 1), round(y, 1), one_line(n, 40)) for x, y, n in _spread(dots, MOST_DOTS)]
    return _Scatter(title, shown, note)


def _spread(items: list[_T], most: int) -> list[_T]:
    """At most `most`, at even intervals from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[place] for place in places]


def _worst_first(chains: Sequence[ValidatedChain]) -> list[int]:
    scores = np.nan_to_num([_value(chain, "lddt_ca") for chain in chains], nan=-1)
    return np.argsort(scores, kind="stable").tolist()


def _value(chain: ValidatedChain, key: str) -> float:
    return float(chain.metrics.get(key, math.nan))


def _cell(value: float, decimals: int) -> str:
    if not math.isfinite(value):
        return "–"
    return f"{value:,.{decimals}f}" if abs(value) < 1e6 else f"{value:.2g}"
