"""Which residue of a predicted chain stands for which residue of a true one."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from openfold.data.matching import MIN_IDENTITY, Match, match_closely, match_ends_free
from openfold.data.records import ChainStructure
from openfold.np.residue_constants import atom_order

CA = atom_order["CA"]
# Two parts of a protein must share half of the shorter one, within these bounds.
_LEAST_OVERLAP, _AMPLE_OVERLAP = 6, 20
_LONGEST_LOOP = 200  # A larger jump in the numbers marks a fusion.

_match_sequences = lru_cache(maxsize=256)(match_closely)  # copies of a chain ask the same
_match_ends_free = lru_cache(maxsize=256)(match_ends_free)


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
    if match := _match_sequences(letters, predicted.sequence):
        return match
    return _match_overlap(predicted, true, resolved)


def _match_overlap(
    predicted: ChainStructure, true: ChainStructure, resolved: np.ndarray
) -> Match | None:
    """Each lacks residues that the other has."""
    (ours, our_places), (theirs, their_places) = _with_loops(predicted), _with_loops(true)
    residue_at = np.full(len(ours) + 1, -1)  # Place -1 lands on the spare one.
    residue_at[our_places] = np.arange(len(our_places))
    match = _match_ends_free(theirs, ours)
    places = residue_at[match.places[their_places[resolved]]]
    pairs = zip(resolved[places >= 0], places[places >= 0], strict=True)
    equal = sum(true.sequence[t] == predicted.sequence[p] != "X" for t, p in pairs)
    least = np.clip(min(len(resolved), len(our_places)) / 2, _LEAST_OVERLAP, _AMPLE_OVERLAP)
    is_same = equal >= max(least, MIN_IDENTITY * (equal + match.mismatches))
    return Match(places, match.mismatches) if is_same else None


def _with_loops(chain: ChainStructure) -> tuple[str, np.ndarray]:
    """The sequence with an X for each number that it skips, and its residues' places in that."""
    steps = np.ones(len(chain.sequence), int)
    if chain.residue_numbers is not None and chain.mask.any(-1).all():
        jumps = np.diff(chain.residue_numbers)
        steps[1:] = np.where((jumps > 1) & (jumps <= _LONGEST_LOOP), jumps, 1)
    parts = ("X" * (step - 1) + letter for step, letter in zip(steps, chain.sequence, strict=True))
    return "".join(parts), steps.cumsum() - 1
