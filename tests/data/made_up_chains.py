"""Random chains of any size for the tests of the feature pipeline."""

import numpy as np

from openfold.data.collate import collate
from openfold.data.expand import expand
from openfold.data.featurize import featurize
from openfold.data.records import GAP, ChainData, ChainStructure, Msa, Templates, decode_tokens
from openfold.np import residue_constants as rc


def random_atoms(aatype, rng):
    """A random walk with Cα spacing, and atoms scattered about each step."""
    steps = rng.normal(size=(len(aatype), 1, 3))
    trace = np.cumsum(3.8 * steps / np.linalg.norm(steps, axis=-1, keepdims=True), axis=0)
    mask = rc.restype_atom37_mask[aatype] > 0
    positions = (trace + rng.normal(size=(len(aatype), 37, 3))) * mask[..., None]
    return positions.astype(np.float32), mask


def random_msa(query, depth, rng):
    tokens = np.tile(query, (depth, 1))
    changed = rng.random(tokens.shape) < 0.5
    changed[0] = False
    tokens[changed] = rng.integers(GAP + 1, size=changed.sum())
    deletions = (changed & (rng.random(tokens.shape) < 0.2)) * rng.integers(1, 200, tokens.shape)
    return Msa(tokens, deletions.astype(np.uint8))


def random_templates(aatype, count, rng):
    if not count:
        return Templates.empty(len(aatype))
    positions, mask = map(
        np.stack, zip(*(random_atoms(aatype, rng) for _ in range(count)), strict=True)
    )
    scores = np.arange(count, 0, -1, dtype=np.float32)
    names = tuple(f"hit{rank}" for rank in range(count))
    return Templates(np.tile(aatype, (count, 1)), positions, mask, scores, names)


def made_up_chain(length=20, depth=12, templates=0, seed=0, name="chain", resolution=2.0):
    rng = np.random.default_rng(seed)
    aatype = rng.integers(20, size=length, dtype=np.uint8)
    sequence = decode_tokens(aatype)
    structure = ChainStructure("A", sequence, *random_atoms(aatype, rng), np.zeros(length, "f4"))
    msa, hits = random_msa(aatype, depth, rng), random_templates(aatype, templates, rng)
    return ChainData(name, "A", sequence, msa, None, hits, structure, resolution)


def batch_of(chains, config, mode="train", seed=0, passes=None, **options):
    """The model's batch for one sample."""
    return expand(collate([featurize(chains, config, mode, seed, passes, **options)]), config)
