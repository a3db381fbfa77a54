"""The definition of identity, as a user would check it."""

from functools import cache

from Bio import Align
from Bio.Align import substitution_matrices

# "Gaps 11 and 1" as Biopython's two arguments take it, and as BLAST means it.
OPENINGS = (11, 12)


@cache
def aligner(opening):
    return Align.PairwiseAligner(
        mode="local",
        substitution_matrix=substitution_matrices.load("BLOSUM62"),
        open_gap_score=-opening,
        extend_gap_score=-1,
    )


def identities(alignment):
    return sum(a == b for a, b in zip(alignment[0], alignment[1], strict=True))


def identity(first, second, opening=11):
    best = next(iter(aligner(opening).align(first, second)), None)
    return 0 if best is None else identities(best) / min(len(first), len(second))
