"""Which predicted chain stands for which true chain.

Sequences decide where they can. Among copies, the mapping that keeps the most true distances wins,
which is the one with the best lDDT. A beam search finds it, and for up to seven copies of a chain,
or 5,040 mappings in all, it leaves none untried.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np

from openfold.data.records import ChainStructure
from openfold.inference.evaluation.neighbours import Neighbours
from openfold.inference.evaluation.residues import CA, ResidueMatch, atoms_of, match_residues

_BEAM_WIDTH = 5040
_UNMAPPED = -1

# By two places in a list of chains, the smaller first; the same place twice is within the chain.
NeighbourTable = dict[tuple[int, int], Neighbours]


class ChainPair(NamedTuple):
    predicted: ChainStructure
    true: ChainStructure
    predicted_atoms: np.ndarray  # on the true chain's residues
    true_atoms: np.ndarray


def map_chains(
    predicted: Sequence[ChainStructure], true: Sequence[ChainStructure]
) -> list[ChainPair]:
    """Pairs in the order of `true`. A chain that has no partner on the other side is left out."""
    candidates = _candidates(predicted, true)
    options = {t: matches for t, matches in enumerate(candidates) if matches}
    true_atoms = [atoms_of(true[t]) for t in options]
    neighbours = neighbour_table([atoms[:, CA] for atoms in true_atoms])
    chosen = _best_mapping(list(options.values()), neighbours, len(predicted))
    return [
        ChainPair(predicted[p], true[t], options[t][p].atoms, atoms)
        for t, p, atoms in zip(options, chosen, true_atoms, strict=True)
        if p != _UNMAPPED
    ]


def neighbour_table(chains: Sequence[np.ndarray]) -> NeighbourTable:
    return {
        (a, b): Neighbours.within(chains[a]) if a == b else Neighbours.between(chains[a], chains[b])
        for a, b in combinations_with_replacement(range(len(chains)), 2)
    }


def _candidates(
    predicted: Sequence[ChainStructure], true: Sequence[ChainStructure]
) -> list[dict[int, ResidueMatch]]:
    """For each true chain, the predicted ones that may stand for it."""
    matches = [[match_residues(mine, theirs) for mine in predicted] for theirs in true]
    errors = np.array([[m.mismatches if m else np.inf for m in row] for row in matches], float)
    errors = errors.reshape(len(true), len(predicted))
    # Two variants of a protein are not copies if each has a closer match.
    closest = np.maximum(errors.min(0, initial=np.inf), errors.min(1, initial=np.inf)[:, None])
    return [
        {p: match for p, match in enumerate(row) if match and errors[t, p] <= closest[t, p]}
        for t, row in enumerate(matches)
    ]


def _best_mapping(
    options: Sequence[Mapping[int, ResidueMatch]], neighbours: NeighbourTable, num_predicted: int
) -> list[int]:
    order = _order_by_contact(len(options), neighbours)
    beams, scores = np.zeros((1, 0), int), np.zeros(1)
    for depth, chain in enumerate(order):
        # One column for each predicted chain, and a last one, `_UNMAPPED`, for none.
        gains = np.full((len(beams), num_predicted + 1), -np.inf)
        for p, match in options[chain].items():
            gains[:, p] = neighbours[chain, chain].preserved(match.atoms[:, CA], match.atoms[:, CA])
        for place, other in enumerate(order[:depth]):
            gains += _interface_gains(other, chain, options, neighbours, num_predicted)[
                beams[:, place]
            ]
        gains[np.arange(len(beams))[:, None], beams] = -np.inf

        # A true chain may go without, as long as enough of its copies are still to come.
        free = np.isfinite(gains[:, :_UNMAPPED]).sum(1)
        to_come = sum(options[t].keys() == options[chain].keys() for t in order[depth + 1 :])
        gains[:, _UNMAPPED] = np.where(free <= to_come, 0, -np.inf)

        totals = (scores[:, None] + gains).ravel()
        best = np.argsort(-totals, kind="stable")[: min(_BEAM_WIDTH, np.isfinite(totals).sum())]
        parents, choices = np.divmod(best, num_predicted + 1)
        choices[choices == num_predicted] = _UNMAPPED
        beams, scores = np.column_stack([beams[parents], choices]), totals[best]
    return beams[0][np.argsort(order)].tolist()


def _interface_gains(
    first: int,
    second: int,
    options: Sequence[Mapping[int, ResidueMatch]],
    neighbours: NeighbourTable,
    num_predicted: int,
) -> np.ndarray:
    """The distances between two true chains that each pair of predicted chains would keep."""
    if first > second:
        return _interface_gains(second, first, options, neighbours, num_predicted).T
    gains = np.zeros((num_predicted + 1, num_predicted + 1))
    if (pairs := neighbours[first, second]).size:
        for (p, one), (q, other) in product(options[first].items(), options[second].items()):
            gains[p, q] = pairs.preserved(one.atoms[:, CA], other.atoms[:, CA])
    return gains


def _order_by_contact(count: int, neighbours: NeighbourTable) -> list[int]:
    """Each next chain touches those before it most, so that a wrong choice shows early."""
    order: list[int] = []
    while rest := [chain for chain in range(count) if chain not in order]:
        order.append(
            max(rest, key=lambda c: sum(neighbours[min(c, o), max(c, o)].size for o in order))
        )
    return order
