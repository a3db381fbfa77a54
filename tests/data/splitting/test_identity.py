from itertools import islice

import numpy as np
import pytest

from openfold.data import identity
from openfold.data.homology import measure
from openfold.data.homology.exhaustive import Targets
from openfold.data.identity import cluster_sequences
from tests.data.splitting.biopython_identity import OPENINGS, aligner, identities
from tests.data.splitting.sequences import TAG, homologue, protein
from tests.support import require_program

ANCESTORS = [protein(seed, length) for seed, length in enumerate((4, 12, 30, 45, 70, 150))]
SEQUENCES = [homologue(text, kept) for text in ANCESTORS for kept in (1, 0.5, 0.3, 0.1)]
SEQUENCES += ["X" * 9, "W" * 30, "W", "AXA" * 10]


@pytest.fixture(scope="module")
def table():
    return np.array([[measure.compare(a, b).identity for b in SEQUENCES] for a in SEQUENCES])


def test_identity_is_biopythons_and_never_below_it(table):
    """Biopython leaves off an end that scores 0, whose identities count here."""

    def most(first, second):
        found = (islice(aligner(opening).align(first, second), 50) for opening in OPENINGS)
        count = max((identities(each) for best in found for each in best), default=0)
        return count / min(len(first), len(second))

    theirs = np.array([[most(first, second) for second in SEQUENCES] for first in SEQUENCES])
    assert (table >= theirs).all() and np.mean(table == theirs) > 0.95


@pytest.mark.parametrize("limit", [0, 0.2, 0.3, 0.5])
def test_the_bounds_of_a_search_miss_no_pair(table, limit):
    targets = Targets(SEQUENCES)
    for query, row in zip(SEQUENCES, table, strict=True):
        found = {index: hit.identity for index, hit in targets.above(query, limit).items()}
        assert found == {index: value for index, value in enumerate(row) if value > limit}


def test_the_nearest_target_is_found_however_far_it_is():
    sequences = [protein(seed, 80 + seed) for seed in range(1, 150)]
    for query in protein(0, 200), homologue(sequences[-1], 0.3):
        best = max(measure.compare(query, target).identity for target in sequences)
        hits = Targets(sequences).nearest_and_above(query, 0.9)
        assert max(hit.identity for hit in hits.values()) == best


def test_chains_too_long_to_count_get_an_upper_bound(monkeypatch):
    pair = protein(0, 300), homologue(protein(0, 300))
    exact = measure.compare(*pair).identities
    monkeypatch.setattr(measure, "_SCALE", 256)
    assert exact <= measure.compare(*pair).identities <= exact + 10


def test_homologues_and_fusions_link_but_chance_and_tags_do_not():
    a, b, c = protein(1), protein(2), protein(3)
    assert cluster_sequences([a, b, homologue(a), c, a.lower()]).tolist() == [0, 1, 0, 2, 0]
    assert cluster_sequences([a, b, homologue(a)], 0.8).tolist() == [0, 1, 2]
    assert cluster_sequences([a, b, c, a + c]).tolist() == [0, 1, 0, 0]
    assert cluster_sequences([a, a[:4], TAG + b[:30], TAG + c[:30]]).tolist() == [0, 1, 2, 3]
    assert cluster_sequences([]).tolist() == []


@pytest.fixture
def families(monkeypatch):
    """As in a set too large to align every pair."""
    monkeypatch.setattr(identity, "_MOST_EXHAUSTIVE_RESIDUES", 0)
    return [homologue(protein(n // 4, 200), 0.85, seed=n) for n in range(40)]


def test_shared_words_find_the_families(families):
    assert cluster_sequences(families).tolist() == [n // 4 for n in range(40)]


@pytest.mark.slow
def test_mmseqs_finds_the_families(families, monkeypatch):
    require_program("mmseqs")
    monkeypatch.setattr(identity, "likely_pairs", lambda _: np.zeros((0, 2), int))
    assert cluster_sequences(families).tolist() == list(range(40))
    assert cluster_sequences(families, mmseqs="mmseqs").tolist() == [n // 4 for n in range(40)]
