from datetime import date

import numpy as np
import pytest

from openfold.data.splitting import choice
from openfold.data.splitting.choice import Entry, Rule, split_entries
from openfold.errors import InputError
from tests.data.splitting.biopython_identity import OPENINGS, identity
from tests.data.splitting.sequences import TAG, homologue, protein

OLD, CUTOFF, NEW = date(2000, 1, 1), date(2010, 1, 1), date(2010, 1, 2)


def highest_identity(entries, split):
    trained, held = (
        {text for entry in part for text in entries[entry].sequences}
        for part in (split.train, split.validation)
    )
    return max(identity(a, b, opening) for a in held for b in trained for opening in OPENINGS)


def mixed_set():
    """Families of two, complexes that tie some together, short chains and peptides."""
    entries = [Entry([homologue(protein(n // 2), 0.8, n)]) for n in range(24)]
    entries += [Entry([protein(n), protein(n + 1)]) for n in (0, 2)]
    entries += [Entry([protein(100 + n), protein(200 + n, 6 + 5 * n)]) for n in range(6)]
    return entries


@pytest.mark.parametrize("seed", range(3))
def test_no_validation_chain_is_above_the_limit(seed):
    entries = mixed_set()
    split = split_entries(entries, Rule(val_size=12, seed=seed))
    assert highest_identity(entries, split) <= 0.3
    assert sorted(split.train + split.validation + split.chance_matches) == list(range(32))
    assert len(split.validation) in (11, 12)
    assert split.chance_matches and min(split.chance_matches) >= 26


def test_the_limit_holds_even_if_the_clustering_misses_every_link(monkeypatch):
    monkeypatch.setattr(choice, "cluster_sequences", lambda texts, *_, **__: np.arange(len(texts)))
    entries = [Entry([homologue(protein(n // 2), 0.8, n)]) for n in range(12)]
    entries += [Entry([protein(50)]), Entry([protein(51)]), Entry([protein(0)] * 2)]
    split = split_entries(entries, Rule(val_size=6))
    assert split.validation == [12, 13]
    assert split.clusters[0] == split.clusters[1] != split.clusters[2]


def test_the_seed_alone_decides(monkeypatch):
    monkeypatch.setattr("openfold.data.homology.exhaustive._CELLS_PER_WORKER", 1)
    first = split_entries(mixed_set(), Rule())
    assert split_entries(mixed_set(), Rule(), workers=2) == first
    singles = [Entry([protein(n)]) for n in range(20)]
    assert len({tuple(split_entries(singles, Rule(seed=n)).validation) for n in range(3)}) == 3


def test_chance_matches_and_tags_may_be_allowed():
    entries = [Entry([TAG + protein(n, 30), protein(100 + n, 5)]) for n in range(10)]
    with pytest.raises(InputError, match="--allow_chance_matches"):
        split_entries(entries, Rule())
    split = split_entries(entries, Rule(val_size=0.3, allow_chance_matches=True))
    assert (len(split.train), len(split.validation)) == (7, 3)


def test_by_date_and_identity():
    entries = [Entry([protein(0)], OLD), Entry([protein(1)], CUTOFF), Entry([protein(2)])]
    entries += [Entry([protein(3)], NEW), Entry([protein(4), homologue(protein(2))], NEW)]
    entries += [Entry([protein(5), protein(3)[:6]], OLD)]
    both = split_entries(entries, Rule(val_after=CUTOFF))
    assert (both.train, both.validation) == ([0, 1, 2], [3])
    assert (both.unused, both.chance_matches) == ([4], [5])
    by_date = split_entries(entries, Rule(val_after=CUTOFF, date_only=True))
    assert (by_date.train, by_date.validation) == ([0, 1, 2, 5], [3, 4])


@pytest.mark.parametrize(
    ("dates", "rule", "message"),
    [
        ([None, None], Rule(), "tie them all together"),
        ([None], Rule(), "tie them all together"),
        ([None, None], Rule(val_size=2), "leaves nothing to train on"),
        ([None, None], Rule(val_after=CUTOFF), "no structure has one"),
        ([OLD, CUTOFF], Rule(val_after=CUTOFF), "validate on.*2000-01-01 to 2010-01-01"),
        ([NEW, NEW], Rule(val_after=CUTOFF), "nothing to train on"),
        ([OLD, NEW], Rule(val_after=CUTOFF), "has an earlier homologue"),
    ],
)
def test_a_set_that_cannot_be_split_is_told_why(dates, rule, message):
    entries = [Entry([homologue(protein(0), 0.9, n)], day) for n, day in enumerate(dates)]
    with pytest.raises(InputError, match=message):
        split_entries(entries, rule)
