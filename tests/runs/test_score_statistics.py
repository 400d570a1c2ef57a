"""The table's intervals and verdicts on simulated models whose true scores are known. `-s` shows the figures."""

import math
from statistics import fmean

import numpy
import pytest

from verl_opd.runs.score_statistics import differ_beyond_noise, lower_limit, scale_of, upper_limit
from verl_opd.runs.score_table import rows_of, verdicts
from verl_opd.runs.scores import Evaluation, ModelScores, SourceScores

TRIALS = 600


def interval(by_prompt, scale):
    return lower_limit(by_prompt, scale[0]), upper_limit(by_prompt, scale[1])


def covered(scores, truth):
    """`scores` is by trial, prompt and answer."""
    found = (interval(each.mean(1).tolist(), scale_of([each.min(), each.max()])) for each in scores)
    return fmean(low - 1e-12 <= truth <= high + 1e-12 for low, high in found)


def chances(rng, difficulty, mean, shape):
    """Of solving each prompt. Their expectation is `mean`."""
    if difficulty == "equal":
        return numpy.full(shape, mean)
    if difficulty == "a few sure":  # a small sample often has none of them
        return numpy.where(rng.random(shape) < 0.8 * mean, 1, 0.2 * mean / (1 - 0.8 * mean))
    return rng.beta(mean, 1 - mean, shape)


@pytest.mark.parametrize(("wrong", "right"), [(0, 1), (-1, 1)])
def test_with_one_answer_a_prompt_the_exact_coverage_is_over_93_percent_at_every_mean(wrong, right):
    least = 1.0
    for count in [*range(1, 65), 100, 200, 500]:
        samples = [[right] * wins + [wrong] * (count - wins) for wins in range(count + 1)]
        low, high = (numpy.array([interval(each, scale_of(each)) for each in samples]).T - wrong) / (right - wrong)
        # Coverage is lowest just outside an interval.
        means = numpy.concatenate([low - 1e-9, high + 1e-9])
        means, wins = means[(means > 0) & (means < 1), None], numpy.arange(count + 1)
        ways = numpy.array([float(math.comb(count, each)) for each in wins])
        odds = ways * means**wins * (1 - means) ** (count - wins)
        least = min(least, (odds * ((low <= means) & (means <= high))).sum(1).min(initial=1))
    print(f"\nleast coverage {least:.4f}")
    assert least >= 0.93


@pytest.mark.parametrize("difficulty", ["equal", "spread", "a few sure"])
@pytest.mark.parametrize(("wrong", "right"), [(0, 1), (-1, 1)])
def test_coverage_with_several_answers_to_a_prompt(difficulty, wrong, right):
    rng, found = numpy.random.default_rng(0), {}
    for prompts, answers in [(10, 4), (30, 16), (100, 4)]:
        for mean in (0.01, 0.05, 0.2, 0.5, 0.95):
            solved = rng.random((TRIALS, prompts, answers)) < chances(rng, difficulty, mean, (TRIALS, prompts, 1))
            found[prompts, answers, mean] = covered(numpy.where(solved, right, wrong), wrong + mean * (right - wrong))
    print(f"\nleast coverage {min(found.values()):.3f}")
    assert min(found.values()) >= 0.93, found


OTHER_REWARDS = {
    "uniform": (lambda rng, shape: rng.random(shape), 0.5),
    "mostly small": (lambda rng, shape: rng.beta(0.1, 1.9, shape), 0.05),
    "a rating": (lambda rng, shape: rng.integers(1, 11, shape), 5.5),
    "0 or 100": (lambda rng, shape: 100 * (rng.random(shape) < 0.4), 40),
    "rarely -5, else 5": (lambda rng, shape: numpy.where(rng.random(shape) < 0.05, -5, 5), 4.5),
    "±1 less a penalty": (lambda rng, shape: numpy.where(rng.random(shape) < 0.05, 1, -1) - rng.random(shape), -1.4),
    "normal": (lambda rng, shape: rng.normal(-3, 20, shape), -3),
    "exponential": (lambda rng, shape: rng.exponential(50, shape), 50),
    "always 7": (lambda rng, shape: numpy.full(shape, 7), 7),
}


@pytest.mark.parametrize("reward", OTHER_REWARDS)
def test_coverage_of_other_rewards(reward):
    rng, (draw, truth) = numpy.random.default_rng(0), OTHER_REWARDS[reward]
    found = [covered(draw(rng, (TRIALS, prompts, 1)), truth) for prompts in (15, 30, 200)]
    print(f"\ncoverage {found}")
    assert min(found) >= 0.93


@pytest.mark.parametrize(
    ("right", "count", "wilsons"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_right_and_wrong_answers_get_little_more_than_wilsons_interval(right, count, wilsons):
    """The values are Newcombe's (Statistics in Medicine 17, 1998, table II)."""
    low, high = interval([1] * right + [0] * (count - right), (0, 1))
    assert low <= wilsons[0] and wilsons[1] <= high and high - low < 1.08 * (wilsons[1] - wilsons[0])


def test_many_continuous_scores_get_little_more_than_the_normal_interval():
    scores = numpy.random.default_rng(0).normal(3, 5, 1000)
    low, high = interval(scores.tolist(), scale_of(scores))
    assert 1 < (high - low) / (2 * 1.96 * scores.std() / 1000**0.5) < 1.15


def test_more_answers_to_a_prompt_narrow_the_interval():
    solved = numpy.random.default_rng(0).random((200, 16)) < 0.4
    one, sixteen = (numpy.ptp(interval(each.mean(1).tolist(), (0, 1))) for each in (solved[:, :1], solved))
    assert sixteen < 0.45 * one


@pytest.mark.parametrize(
    ("won", "lost", "differ"),
    [(5, 0, False), (6, 0, True), (8, 2, False), (15, 4, True), (0, 0, False), (520, 480, False), (545, 455, True)],
)
def test_with_right_and_wrong_answers_the_paired_test_is_the_sign_test(won, lost, differ):
    """Its two-sided p-values are 0.063, 0.031, 0.109, 0.019, 1, 0.217 and 0.005."""
    first, second = [1] * won + [0] * lost + [1] * 50, [0] * won + [1] * lost + [1] * 50
    assert differ_beyond_noise(first, second) is differ


def evaluated(rng, chances_by_model, copies, is_greedy, wrong=0):
    """A file in which each prompt stands `copies` times. A greedy model gives all copies one answer."""
    prompts, models = numpy.repeat(numpy.arange(len(copies)), copies), []
    for name, chance in chances_by_model.items():
        luck = rng.random(len(copies))[prompts] if is_greedy else rng.random(len(prompts))
        scores = numpy.where(luck < chance[prompts], 1.0, wrong).tolist()
        by_row = {str(row): score for row, score in enumerate(scores)}
        found = SourceScores(by_row, len(scores), 1, 0, [min(scores), max(scores)])
        models.append(ModelScores(name, False, {"aime": found}, {}))
    firsts = numpy.searchsorted(prompts, prompts).tolist()
    return Evaluation({}, models, first_copies={str(row): str(at) for row, at in enumerate(firsts) if row != at})


def is_called_different(evaluation):
    return verdicts(evaluation)[-1].endswith(", by more than noise.")


@pytest.mark.parametrize(
    ("copies", "is_greedy", "mean", "wrong"),
    [
        ([1] * 100, False, 0.5, -1),
        ([8] * 30, True, 0.2, 0),
        ([8] * 30, False, 0.05, 0),
        ([1] * 27 + [50] * 3, True, 0.4, 0),
        ([1, 2, 12] * 10, False, 0.4, -1),
    ],
)
def test_equal_models_on_repeated_prompts_are_covered_and_seldom_called_different(copies, is_greedy, mean, wrong):
    rng, held, different = numpy.random.default_rng(0), [], []
    for _ in range(TRIALS):
        chance = chances(rng, "spread", mean, len(copies))
        evaluation = evaluated(rng, {"base": chance, "global_step_1": chance}, copies, is_greedy, wrong)
        held += [row.interval[0] <= wrong + mean * (1 - wrong) <= row.interval[1] for row in rows_of(evaluation)]
        different.append(is_called_different(evaluation))
    print(f"\ncoverage {fmean(held):.3f}, called different {fmean(different):.3f}")
    assert fmean(held) >= 0.93 and fmean(different) <= 0.07


def test_the_best_of_ten_equal_checkpoints_is_seldom_said_to_lead_the_untrained_student():
    rng, names, leads = numpy.random.default_rng(0), ["base", *(f"global_step_{step}" for step in range(10))], []
    for _ in range(150):
        evaluation = evaluated(rng, dict.fromkeys(names, numpy.full(100, 0.5)), [1] * 100, is_greedy=False)
        leads.append("base" not in verdicts(evaluation)[-1])
    assert fmean(leads) <= 0.07


@pytest.mark.parametrize("copies", [[1] * 500, [32] * 30])
def test_a_gain_of_ten_points_is_nearly_always_seen(copies):
    rng, seen = numpy.random.default_rng(0), []
    for _ in range(60):
        chance = chances(rng, "spread", 0.3, len(copies))
        models = {"base": chance, "global_step_1": chance + (1 - chance) / 7}
        seen.append(is_called_different(evaluated(rng, models, copies, is_greedy=False)))
    print(f"\nseen {fmean(seen):.3f}")
    assert fmean(seen) >= 0.9
