"""TM-score (Zhang and Skolnick, 2004) and GDT (Zemla, 2003), each at its best superposition.

A least-squares fit of all residues understates both whenever a part is right and the rest is not.
So the fit is started from fragments of many lengths, and repeated on the residues that came close.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Points = Float[np.ndarray, "points 3"]

_GDT_CUTOFFS = np.array([0.5, 1, 2, 4, 8])
_SHORTEST_FRAGMENT = 4
_STARTS_PER_LENGTH = 48
_FEWEST_FITTED = 3
_ROUNDS = 12


class FoldScores(NamedTuple):
    tm_score: float
    gdt_ts: float
    gdt_ha: float
    rmsd: float


def fit(
    mobile: Points, target: Points, weights: Float[np.ndarray, "*fits points"] | None = None
) -> tuple[Float[np.ndarray, "*fits 3 3"], Float[np.ndarray, "*fits 1 3"]]:
    """Kabsch's fit, for each row of weights: `mobile @ rotation + shift` is closest to `target`."""
    weights = np.ones(len(mobile)) if weights is None else weights
    weights = (weights / weights.sum(-1, keepdims=True))[..., None, :]
    mobile_centre, target_centre = weights @ mobile, weights @ target
    covariance = (weights * mobile.T) @ target - mobile_centre.swapaxes(-1, -2) @ target_centre
    left, _, right = np.linalg.svd(covariance)
    left[..., -1] *= np.linalg.det(left @ right)[..., None]  # never a mirror image
    rotation = left @ right
    return rotation, target_centre - mobile_centre @ rotation


def rmsd(first: Points, second: Points) -> float:
    """Of the points as they lie."""
    return float(np.sqrt(((first - second) ** 2).sum(-1).mean()))


def fitted_rmsd(mobile: Points, target: Points) -> float:
    rotation, shift = fit(mobile, target)
    return rmsd(mobile @ rotation + shift, target)


def fold_scores(predicted: Points, true: Points, length: int | None = None) -> FoldScores:
    """Scores of matched Cα atoms. `length` counts the true residues, also those not predicted."""
    predicted, true = predicted.astype(np.float64), true.astype(np.float64)
    length = length or len(true)
    d0 = max(1.24 * float(np.cbrt(length - 15)) - 1.8, 0.5)
    best_sum, best_distances, within = -1.0, np.empty(0), np.zeros(len(_GDT_CUTOFFS))
    for distances in _search(predicted, true, d0):
        sums = _closeness(distances, d0).sum(-1)
        if sums.max() > best_sum:
            best_sum, best_distances = sums.max(), distances[sums.argmax()]
        within = np.maximum(within, [(distances <= c).sum(-1).max() for c in _GDT_CUTOFFS])
    # Each fit with these weights can only raise the TM-score.
    for _ in range(_ROUNDS):
        best_distances = _distances(predicted, true, _closeness(best_distances, d0) ** 2)
    return FoldScores(
        tm_score=float(_closeness(best_distances, d0).sum() / length),
        gdt_ts=float(within[1:].mean() / length),
        gdt_ha=float(within[:-1].mean() / length),
        rmsd=fitted_rmsd(predicted, true),
    )


def _closeness(distances: np.ndarray, d0: float) -> np.ndarray:
    return 1 / (1 + (distances / d0) ** 2)


def _distances(predicted: Points, true: Points, weights: np.ndarray) -> np.ndarray:
    rotation, shift = fit(predicted, true, weights)
    return np.linalg.norm(predicted @ rotation + shift - true, axis=-1)


def _search(predicted: Points, true: Points, d0: float) -> Iterator[np.ndarray]:
    """Yield the distances, [fits, res], of every superposition that is tried."""
    yield (start := _distances(predicted, true, _fragments(len(true))))
    fewest = min(_FEWEST_FITTED, len(true))
    for cutoff in (float(np.clip(d0, 4.5, 8.0)) + 1, 4.0, 2.0, 1.0):
        distances = start
        tried: set[bytes] = set()
        for _ in range(_ROUNDS):
            enough = np.partition(distances, fewest - 1, axis=-1)[:, fewest - 1 : fewest]
            close = {row.tobytes(): row for row in distances <= np.maximum(cutoff, enough)}
            new = [row for key, row in close.items() if key not in tried]
            if not new:
                break
            tried.update(close)
            yield (distances := _distances(predicted, true, np.array(new)))


def _fragments(length: int) -> np.ndarray:
    """Masks, [fragments, res], of the whole chain, its halves, its quarters and so on."""
    shortest = min(_SHORTEST_FRAGMENT, length)
    position = np.arange(length)
    masks = []
    for size in sorted({max(length >> halvings, shortest) for halvings in range(6)} | {shortest}):
        starts = np.unique(np.linspace(0, length - size, _STARTS_PER_LENGTH).astype(int))[:, None]
        masks.append((position >= starts) & (position < starts + size))
    return np.concatenate(masks)
