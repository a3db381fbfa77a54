"""The draws of a run."""

from collections import Counter

import numpy as np
import pytest

from openfold.data.loading.schedule import STEPS_PER_BUCKET_WINDOW, Draw, Pool, Schedule

LENGTHS = np.random.default_rng(0).integers(30, 256, size=500)
EVEN = Pool(np.ones(500), LENGTHS)


def draws(schedule, steps):
    return [draw for step in steps for draw in schedule.draws(step)]


def test_items_follow_their_weights_and_sets_their_share():
    pools = [Pool(np.array([1.0, 0.0, 3.0]), np.ones(3)), Pool(np.ones(1), np.ones(1))]
    counts = Counter(draws(Schedule(pools, 0, 50, distillation_prob=0.75), range(200)))
    shares = {draw: count / 10_000 for draw, count in counts.items()}
    assert shares == pytest.approx({(0, 0): 1 / 16, (0, 2): 3 / 16, (1, 0): 0.75}, abs=0.015)
    alone = Schedule(pools[:1], 0, 50, distillation_prob=0.75)
    assert {draw.pool for draw in alone.draws(0)} == {0}


def test_recycles_are_uniform():
    schedule = Schedule([EVEN], 0, 1)
    counts = np.bincount([schedule.recycles(step, 3) for step in range(2000)])
    np.testing.assert_allclose(counts / 2000, [0.25] * 4, atol=0.04)


def test_no_two_positions_or_seeds_share_their_randomness():
    schedules = [Schedule([EVEN], seed, 4) for seed in (0, 1, 2, -1)]
    seeds = {
        s.feature_seed(step, slot) for s in schedules for step in range(4) for slot in range(4)
    }
    assert len(seeds) == 64
    assert len({tuple(s.draws(step)) for s in schedules for step in range(4)}) == 16


def test_buckets_regroup_the_same_draws_with_little_padding():
    plain, bucketed = (Schedule([EVEN], 3, 4, bucket_by_length=flag) for flag in (False, True))
    window = range(STEPS_PER_BUCKET_WINDOW, 2 * STEPS_PER_BUCKET_WINDOW)
    assert sorted(draws(plain, window)) == sorted(draws(bucketed, window))

    def lengths(schedule):
        return LENGTHS[[draw.item for draw in draws(schedule, window)]].reshape(-1, 4)

    def padding(table):
        return 1 - table.mean() / table.max(axis=1).mean()

    assert padding(lengths(bucketed)) < 0.04 < 0.2 < padding(lengths(plain))
    assert (np.diff(lengths(bucketed)[:, 0]) < 0).sum() > 8  # not short to long
    assert Schedule([EVEN], 3, 4, bucket_by_length=True).draws(50) == bucketed.draws(50)


def test_replacements_reach_every_other_item_once():
    schedule = Schedule([Pool(np.array([1e9, 1, 1, 1e9]), np.ones(4))], 0, 1)
    others = [draw.item for draw in schedule.replacements(5, 0, Draw(0, 0))]
    assert others[0] == 3
    assert sorted(others) == [1, 2, 3]
