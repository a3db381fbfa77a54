"""MSA block deletion (Algorithm 1), sampling and masking (supplement 1.2.7), on row numbers."""

import numpy as np
from jaxtyping import Bool, Integer, UInt8
from ml_collections import ConfigDict

AMINO_ACIDS = 20
MASK = 22
TOKENS = 23


def surviving_rows(
    depth: int, settings: ConfigDict, rng: np.random.Generator
) -> Integer[np.ndarray, " kept"]:
    """The rows left after deleting contiguous blocks. The query always stays."""
    block = int(depth * settings.msa_fraction_per_block)
    blocks = settings.num_blocks
    if settings.randomize_num_blocks:
        blocks = rng.integers(blocks + 1)
    keep = np.ones(depth, dtype=bool)
    for start in rng.integers(depth, size=blocks):
        keep[start : start + block] = False
    keep[0] = True
    return np.flatnonzero(keep)


def shuffle_after_query(
    rows: Integer[np.ndarray, " rows"], rng: np.random.Generator
) -> Integer[np.ndarray, " rows"]:
    return np.concatenate([rows[:1], rng.permutation(rows[1:])])


def draw_from_columns(
    tokens: UInt8[np.ndarray, "rows res"],
    columns: Integer[np.ndarray, " sites"],
    rng: np.random.Generator,
) -> UInt8[np.ndarray, " sites"]:
    """Samples each column's profile by picking a random row, so no profile is ever counted."""
    return tokens[rng.integers(len(tokens), size=len(columns)), columns]


def corrupt(
    tokens: UInt8[np.ndarray, "clusters res"],
    sites: Bool[np.ndarray, "clusters res"],
    from_profile: Integer[np.ndarray, " sites"],
    settings: ConfigDict,
    rng: np.random.Generator,
) -> UInt8[np.ndarray, "clusters res"]:
    """Gives each site a random amino acid, its profile's draw, its own token or the mask token."""
    count = len(from_profile)
    edges = np.cumsum([settings.uniform_prob, settings.profile_prob, settings.same_prob])
    choice = np.searchsorted(edges, rng.random(count), side="right")
    anything = rng.integers(AMINO_ACIDS, size=count)
    corrupted = tokens.copy()
    corrupted[sites] = np.choose(choice, [anything, from_profile, tokens[sites], np.array(MASK)])
    return corrupted
