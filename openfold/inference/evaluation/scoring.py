"""Every score of one prediction: of its chains, its interfaces and the complex as a whole."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from openfold.data.matching import MIN_IDENTITY
from openfold.data.records import ChainStructure
from openfold.errors import InputError
from openfold.inference.evaluation.mapping import ChainPair, map_chains, neighbour_table
from openfold.inference.evaluation.neighbours import lddt
from openfold.inference.evaluation.residues import CA
from openfold.metrics.dockq import dockq
from openfold.metrics.tm_score import fold_scores

logger = logging.getLogger(__name__)

CHAINS, INTERFACES, COMPLEXES = LEVELS = ("chains", "interfaces", "complexes")


class Item(NamedTuple):
    """A true chain, interface or complex: what several predictions can have in common."""

    target: str
    chains: str

    def __str__(self) -> str:
        if "+" in self.chains:
            return f"{self.target} {self.chains}"
        return f"{self.target.removesuffix(f'_{self.chains}')}_{self.chains}"


class Score(NamedTuple):
    """One row of a level's table.

    `sequences` tells copies, which are no independent evidence, from different proteins.
    """

    level: str
    item: Item
    target: str
    prediction: str
    chains: str
    predicted_chains: str
    residues: int
    sequences: frozenset[str]
    metrics: dict[str, float]


def score_prediction(
    target: str, name: str, predicted: Sequence[ChainStructure], true: Sequence[ChainStructure]
) -> list[Score]:
    """Score the prediction `name`. True chains that it does not try to model are passed over."""
    pairs = _checked_pairs(target, name, predicted, true)
    labels = _first_copies(pairs, true)

    def score(level: str, scored: Sequence[ChainPair], metrics: dict[str, float]) -> Score:
        return Score(
            level,
            Item(target, "+".join(sorted(labels[pair.true.chain_id] for pair in scored))),
            target,
            name,
            chains="+".join(pair.true.chain_id for pair in scored),
            predicted_chains="+".join(pair.predicted.chain_id for pair in scored),
            residues=sum(int(pair.true.mask[:, CA].sum()) for pair in scored),
            sequences=frozenset(pair.true.sequence for pair in scored),
            metrics=metrics,
        )

    scores, dockqs = [], []
    within, between = np.zeros(2), np.zeros(2)  # distances preserved, and all of them
    for (a, b), neighbours in neighbour_table([pair.true_atoms[:, CA] for pair in pairs]).items():
        one, other = pairs[a], pairs[b]
        preserved = neighbours.preserved(one.predicted_atoms[:, CA], other.predicted_atoms[:, CA])
        share = lddt(preserved, neighbours.size)
        if a == b:
            within += (preserved, neighbours.size)
            scores.append(score(CHAINS, [one], {"lddt_ca": share, **_fold_scores([one])}))
        elif neighbours.size:
            between += (preserved, neighbours.size)
            true_atoms = (one.true_atoms, other.true_atoms)
            if docking := dockq((one.predicted_atoms, other.predicted_atoms), true_atoms):
                dockqs.append(docking.dockq)
                metrics = {**docking._asdict(), "interface_lddt_ca": share}
                scores.append(score(INTERFACES, [one, other], metrics))
    if len(pairs) > 1:
        metrics = {
            "dockq": float(np.mean(dockqs)) if dockqs else np.nan,
            "interface_lddt_ca": lddt(*between),
            "lddt_ca": lddt(*(within + between)),
        }
        scores.append(score(COMPLEXES, pairs, metrics | _fold_scores(pairs)))
    return scores


def _checked_pairs(
    target: str, name: str, predicted: Sequence[ChainStructure], true: Sequence[ChainStructure]
) -> list[ChainPair]:
    if not all(np.isfinite(chain.positions[chain.mask]).all() for chain in predicted):
        raise InputError(f"{name}: some predicted coordinates are not finite")
    pairs = map_chains(predicted, true)
    if not pairs:
        raise InputError(
            f"{name}: no chain has the sequence of a resolved chain of {target} "
            f"(at least {MIN_IDENTITY:.0%} identical)"
        )
    mapped = {pair.predicted.chain_id for pair in pairs}
    if extra := [chain.chain_id for chain in predicted if chain.chain_id not in mapped]:
        logger.warning("%s: not scored, for want of a true chain: %s", name, ", ".join(extra))
    return pairs


def _first_copies(pairs: Sequence[ChainPair], true: Sequence[ChainStructure]) -> dict[str, str]:
    """Name the scored copies of a chain as if they were its first ones.

    Two predictions of one chain then stay comparable when each fits another copy best.
    """
    copies = defaultdict(list)
    for chain in true:
        copies[chain.sequence].append(chain.chain_id)
    return {pair.true.chain_id: copies[pair.true.sequence].pop(0) for pair in pairs}


def _fold_scores(pairs: Sequence[ChainPair]) -> dict[str, float]:
    predicted = np.concatenate([pair.predicted_atoms[:, CA] for pair in pairs])
    true = np.concatenate([pair.true_atoms[:, CA] for pair in pairs])
    in_true = np.isfinite(true[:, 0])
    in_both = in_true & np.isfinite(predicted[:, 0])
    return fold_scores(predicted[in_both], true[in_both], int(in_true.sum()))._asdict()
