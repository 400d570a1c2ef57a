"""The interval covers, and a lead is seldom claimed where there is none."""

import numpy as np
import pytest

from verl_opd.comparison.intervals import differ_beyond_noise, interval

DRAWS = {
    "normal": (lambda random, size: random.normal(0.4, 0.05, size), 0.94),
    "accuracy on 200 prompts": (lambda random, size: random.binomial(200, 0.4, size) / 200, 0.90),
    "skewed": (lambda random, size: random.gamma(4, 0.1, size), 0.92),
}


@pytest.mark.parametrize(("seeds", "t"), [(2, 12.706205), (3, 4.302653), (10, 2.262157), (101, 1.983972)])
def test_it_has_the_width_of_the_tables(seeds, t):
    scores = np.arange(seeds) ** 2 / 7
    half = t * scores.std(ddof=1) / seeds**0.5
    assert interval(scores.tolist()) == pytest.approx((scores.mean() - half, scores.mean() + half))


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize("kind", DRAWS)
def test_it_covers_the_true_mean(kind, seeds):
    draw, least = DRAWS[kind]
    intervals = map(interval, draw(np.random.default_rng(seeds), (3000, seeds)).tolist())
    covered = np.mean([low <= 0.4 <= high for low, high in intervals])
    assert least <= covered <= 0.965


@pytest.mark.parametrize("spreads", [(1, 1), (1, 4), (1, 1, 1, 1, 1, 1)])
def test_the_best_of_equal_arms_is_seldom_said_to_lead(spreads):
    trials = np.random.default_rng(0).normal(size=(600, len(spreads), 3)) * np.array(spreads)[:, None]
    ranked = [sorted(arms, key=sum) for arms in trials.tolist()]
    claimed = np.mean([differ_beyond_noise(arms[-1], arms[0], len(arms)) for arms in ranked])
    assert claimed < 0.075


def test_a_real_lead_is_found_but_not_from_one_seed_or_from_ties():
    trials = np.random.default_rng(0).normal(size=(100, 2, 3))
    assert np.mean([differ_beyond_noise((first + 5).tolist(), second.tolist()) for first, second in trials]) > 0.9
    assert interval([1.0]) is None and not differ_beyond_noise([9.0], [1.0, 1.1])
    assert not differ_beyond_noise([0.1, 0.1], [0.2, 0.2])
