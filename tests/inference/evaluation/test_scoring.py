from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from scipy.stats import norm, ttest_1samp

from openfold.errors import InputError
from openfold.inference.evaluation.mapping import map_chains
from openfold.inference.evaluation.neighbours import Neighbours
from openfold.inference.evaluation.residues import match_residues
from openfold.inference.evaluation.scoring import Item, Score
from openfold.inference.evaluation.statistics import bootstrap_interval, compare
from openfold.np.protein import PDB_CHAIN_IDS
from tests.inference.evaluation.decoys import scores_of, turned, warped
from tests.reports.example_predictions import haemoglobin, part

PERFECT = pytest.approx(
    {"lddt_ca": 1, "tm_score": 1, "gdt_ts": 1, "gdt_ha": 1, "rmsd": 0}, abs=1e-4
)


def copies(count, length=12):
    """Identical helices side by side, each turned a little further than the last."""
    helix = part(haemoglobin()[0], slice(3, 3 + length))
    return [
        replace(turned(helix, 9 * i, np.array([8.0 * i, 0, 0])), chain_id=PDB_CHAIN_IDS[i])
        for i in range(count)
    ]


def shuffled(chains, seed):
    order = np.random.default_rng(seed).permutation(len(chains))
    return [replace(chains[place], chain_id=f"was {chains[place].chain_id}") for place in order]


def with_tag(chain, tag):
    """Unresolved residues before the chain."""
    padded = part(chain, [0] * len(tag) + list(range(len(chain.sequence))))
    padded.mask[: len(tag)] = False
    return replace(padded, sequence=tag + chain.sequence)


def test_residues_are_matched_across_tags_gaps_and_mutations():
    chain = haemoglobin()[0]
    mutant = replace(chain, sequence=chain.sequence[:30] + "W" + chain.sequence[31:])
    gapped = part(mutant, np.r_[5:40, 62:100])
    for true in (gapped, with_tag(gapped, "MGSSHHHHHHSSGLVPRGSHM")):
        (score,) = scores_of([turned(chain, 70, 12)], [true])
        assert (score.residues, score.metrics) == (73, PERFECT)


@pytest.mark.parametrize(
    ("predicted_rows", "true_rows"),
    [
        (np.r_[4:20], np.r_[0:9, 13:20]),
        (np.r_[30:120], np.r_[0:60]),
        (np.r_[0:40, 55:90], np.r_[20:70, 80:141]),
    ],
)
def test_each_side_may_lack_residues_that_the_other_has(predicted_rows, true_rows):
    chain = haemoglobin()[0]
    numbers = predicted_rows - predicted_rows[0] + 1
    predicted = replace(part(chain, predicted_rows), residue_numbers=numbers)
    true = replace(part(chain, true_rows), residue_numbers=true_rows + 501)
    atoms = match_residues(predicted, true).atoms[:, 1]
    shared = np.isin(true_rows, predicted_rows)
    assert (atoms[shared] == true.positions[shared, 1]).all() and np.isnan(atoms[~shared]).all()


def test_a_few_equal_residues_make_no_match():
    alpha, beta = haemoglobin()[:2]
    assert match_residues(alpha, beta) is None
    assert match_residues(part(alpha, slice(70)), part(alpha, slice(60, 141))) is None


def test_numbers_settle_a_gap_that_letters_cannot():
    chain = replace(haemoglobin()[0], residue_numbers=np.arange(1, 142))
    assert chain.sequence[11:13] == "AA"
    for missing in (11, 12):
        rows = np.delete(np.arange(141), missing)
        (score,) = scores_of([chain], [replace(part(chain, rows), residue_numbers=rows + 1)])
        assert score.metrics == PERFECT


def test_numbers_that_disagree_with_the_sequence_are_ignored():
    chain = replace(haemoglobin()[0], residue_numbers=np.arange(1, 142))
    renumbered = replace(part(chain, slice(20, 90)), residue_numbers=np.arange(1, 71))
    assert scores_of([chain], [renumbered])[0].metrics == PERFECT


def test_leaving_residues_out_lowers_the_scores():
    true = part(haemoglobin()[0], slice(100))
    (score,) = scores_of([part(true, slice(50))], [true])
    assert score.metrics["tm_score"] == score.metrics["gdt_ts"] == pytest.approx(0.5)
    assert score.metrics["lddt_ca"] < 0.5


def test_another_protein_is_refused():
    alpha, beta = haemoglobin()
    with pytest.raises(InputError, match="model: no chain has the sequence"):
        scores_of([alpha], [beta])


@pytest.mark.parametrize("length", [1, 2, 3])
def test_the_shortest_chains_can_be_scored(length):
    chain = part(haemoglobin()[0], slice(length))
    assert scores_of([turned(chain, 50, 3)], [chain])[0].metrics["tm_score"] == pytest.approx(1)


@pytest.mark.parametrize("count", [2, 4, 12])
def test_a_perfect_prediction_with_swapped_copies_is_perfect(count):
    true = copies(count)
    (score,) = scores_of(shuffled(true, seed=3), true, "complexes")
    assert score.predicted_chains == "+".join(f"was {chain.chain_id}" for chain in true)
    for metric in ("dockq", "interface_lddt_ca", "lddt_ca", "tm_score"):
        assert score.metrics[metric] == pytest.approx(1)


def test_the_mapping_is_the_best_of_all():
    true = copies(5)
    predicted = shuffled([turned(warped(c, 1, i), 60, 3, seed=i) for i, c in enumerate(true)], 1)
    neighbours = Neighbours.within(np.concatenate([c.positions[:, 1] for c in true]))
    orders = (np.concatenate([c.positions[:, 1] for c in p]) for p in permutations(predicted))
    best = max(neighbours.preserved(ca, ca) for ca in orders) / neighbours.size
    assert scores_of(predicted, true, "complexes")[0].metrics["lddt_ca"] == pytest.approx(best)


def test_spare_copies_on_either_side_are_left_out(caplog):
    true = [warped(chain, 0.5, seed) for seed, chain in enumerate(copies(4))]
    (score,) = scores_of(shuffled(true[2:], 3), true, "interfaces")
    assert (score.chains, score.item) == ("C+D", Item("target", "A+B"))
    assert score.metrics["dockq"] == pytest.approx(1)
    assert scores_of(true, true[1:3], "complexes")[0].predicted_chains == "B+C"
    assert "not scored, for want of a true chain: A, D" in caplog.text


def test_variants_of_a_protein_are_not_swapped():
    first, second = copies(2, length=30)
    second = replace(second, sequence=second.sequence[:9] + "P" + second.sequence[10:])
    swapped = [
        replace(first, positions=second.positions),
        replace(second, positions=first.positions),
    ]
    pairs = map_chains(swapped, [first, second])
    assert [pair.predicted.chain_id for pair in pairs] == ["A", "B"]


def test_chains_that_do_not_touch_have_no_interface():
    true = copies(5)[::4]
    assert scores_of(true, true, "interfaces") == []
    assert np.isnan(scores_of(true, true, "complexes")[0].metrics["dockq"])


def unrelated(count):
    letters = np.random.default_rng(0).choice(list("ACDEFGHIKLMNPQRSTVWY"), (count, 80))
    return list(map("".join, letters))


def chain_scores(values, sequences=None, metric="lddt_ca"):
    return [
        Score("chains", Item(f"t{i}", "A"), "", "", "A", "A", 9, frozenset([seq]), {metric: value})
        for i, (value, seq) in enumerate(
            zip(values, sequences or unrelated(len(values)), strict=True)
        )
    ]


def test_five_points_lost_stand_out_from_chains_that_differ_by_far_more():
    rng = np.random.default_rng(0)
    before = rng.uniform(0.3, 0.95, 13)
    noise = rng.normal(0, 0.03, 13)
    (lost,) = compare(chain_scores(before + noise - 0.05)[::-1], chain_scores(before))
    assert (lost.verdict, lost.low < -0.05 < lost.high) == ("WORSE", True)
    (same,) = compare(chain_scores(before + noise), chain_scores(before))
    assert same.verdict == "no clear change"


def test_a_lower_rmsd_is_better():
    new, old = (chain_scores(values, metric="rmsd") for values in ([1, 2, 3] * 2, [2, 4, 4] * 2))
    assert compare(new, old)[0].verdict == "better"
    assert compare(old, new)[0].verdict == "WORSE"


@pytest.mark.parametrize(("families", "verdict"), [(5, "too few to tell"), (6, "WORSE")])
def test_copies_and_homologues_are_not_independent_evidence(families, verdict):
    sequences = [s for base in unrelated(families) for s in (base, base, base[:60] + base[:20])]
    new, old = (chain_scores([value] * len(sequences), sequences) for value in (0.7, 0.8))
    (comparison,) = compare(new, old)
    assert (comparison.cluster_count, comparison.verdict) == (families, verdict)


def test_one_large_family_that_gains_is_no_verdict():
    family, *others = unrelated(8)
    sequences = [family[:i] + "W" + family[i + 1 :] for i in range(30)] + others
    changes = np.array([0.1] * 30 + [0.02, -0.03, -0.01, 0.01, -0.02, -0.04, 0.0])
    new, old = chain_scores(0.5 + changes, sequences), chain_scores([0.5] * 37, sequences)
    assert compare(new, old)[0].verdict == "no clear change"
    assert compare(new, old, {s: i for i, s in enumerate(sequences)})[0].verdict == "better"


def test_entries_of_the_same_families_count_once():
    clusters = {"heavy": 0, "other heavy": 0, "lysozyme": 1, "spike": 2}
    entries = [("heavy", "lysozyme"), ("other heavy", "lysozyme"), ("heavy", "spike")]
    scores = [
        Score(
            "interfaces", Item(f"t{i}", ids), f"t{i}", "", ids, ids, 9, frozenset(s), {"dockq": 1}
        )
        for i, pair in enumerate(entries)
        for ids, s in (("A+B", pair), ("A+C", pair[:1]))
    ]
    assert compare(scores, scores, clusters)[0].clusters == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("count", [8, 40])
def test_the_interval_is_as_wide_as_students(count):
    differences = norm(loc=1).ppf((np.arange(count) + 0.5) / count)
    low, high = ttest_1samp(differences, 0).confidence_interval()
    interval = bootstrap_interval(differences, np.arange(count))
    assert interval == pytest.approx((low, high), abs=0.05 * (high - low))
