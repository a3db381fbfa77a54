"""Unrelated sequences and their homologues."""

import numpy as np

from openfold.data.homology.measure import LETTERS

TAG = "MGSSHHHHHHSSGLVPRGSH"


def protein(seed, length=100):
    return "".join(np.random.default_rng(seed).choice(list(LETTERS[:20]), length))


def homologue(sequence, kept=0.6, seed=0):
    """With substitutions, a deletion and an insertion."""
    rng = np.random.default_rng([seed, 1])
    text = "".join(x if rng.random() < kept else rng.choice(list(LETTERS[:20])) for x in sequence)
    third = len(text) // 3
    return text[:third] + text[third + 2 : 2 * third] + "GSG" + text[2 * third :]
