"""Which residue of a predicted chain stands for which residue of a true one."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from openfold.data.matching import Match, match_closely
from openfold.data.records import ChainStructure
from openfold.np.residue_constants import atom_order

CA = atom_order["CA"]

_match_sequences = lru_cache(maxsize=256)(match_closely)  # copies of a chain ask the same


class ResidueMatch(NamedTuple):
    """`atoms` is the prediction on the true chain's residues, NaN where it has none."""

    atoms: np.ndarray
    mismatches: int


def atoms_of(chain: ChainStructure) -> np.ndarray:
    """[res, 37, 3], with NaN for an absent atom."""
    return np.where(chain.mask[..., None], chain.positions.astype(np.float64), np.nan)


def match_residues(predicted: ChainStructure, true: ChainStructure) -> ResidueMatch | None:
    """None unless the chains are the same protein and share a Cα."""
    resolved = np.flatnonzero(true.mask.any(-1))
    if not len(resolved):
        return None
    match = _match_resolved(predicted, true, resolved)
    if match is None:
        return None
    paired = match.places >= 0
    atoms = np.full(true.positions.shape, np.nan)
    atoms[resolved[paired]] = atoms_of(predicted)[match.places[paired]]
    shares_ca = (np.isfinite(atoms[:, CA, 0]) & true.mask[:, CA]).any()
    return ResidueMatch(atoms, match.mismatches) if shares_ca else None


def _match_resolved(
    predicted: ChainStructure, true: ChainStructure, resolved: np.ndarray
) -> Match | None:
    """The place in `predicted` of each resolved true residue."""
    letters = "".join(true.sequence[place] for place in resolved)
    if predicted.sequence == true.sequence:
        return Match(resolved, 0)
    # Where all numbers agree with the letters, they also tell which side of a gap a residue is on.
    if predicted.residue_numbers is not None and true.residue_numbers is not None:
        place_of = {number: place for place, number in enumerate(predicted.residue_numbers)}
        places = np.array([place_of.get(number, -1) for number in true.residue_numbers[resolved]])
        in_order = (np.diff(places, prepend=-1) > 0).all()
        if in_order and "".join(predicted.sequence[place] for place in places) == letters:
            return Match(places, 0)
    if whole := _match_sequences(true.sequence, predicted.sequence):
        return Match(whole.places[resolved], whole.mismatches)
    # A long tag, which is rarely resolved, can hide that the proteins are the same.
    return _match_sequences(letters, predicted.sequence)
