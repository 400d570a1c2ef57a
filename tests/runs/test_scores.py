"""The intervals, the paired test, and the table of `verl-opd eval`."""

import json
import random
from statistics import fmean

import pytest

from verl_opd.errors import UserError
from verl_opd.runs.folder import RunFolder
from verl_opd.runs.history import open_run
from verl_opd.runs.score_statistics import differ_beyond_noise, interval
from verl_opd.runs.score_table import as_text
from verl_opd.runs.scores import Evaluation, ModelScores, SourceScores, evaluations_in


def model(name, right, is_teacher=False, rows=range(40)):
    by_prompt = {str(row): float(row < right) for row in rows}
    return ModelScores(name, is_teacher, {"sums": SourceScores(by_prompt, len(by_prompt), 1234.5, 0.25)}, {})


@pytest.mark.parametrize(
    ("right", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_one_answer_a_prompt_gives_wilsons_interval(right, count, expected):
    """The values are Newcombe's (Statistics in Medicine 17, 1998, table II)."""
    assert interval([1] * right + [0] * (count - right), count) == pytest.approx(expected, abs=5e-5)


def test_other_rewards_get_the_normal_interval():
    assert interval([2, 4, 6, 8], 4) == pytest.approx((5 - 1.96 * 1.291, 5 + 1.96 * 1.291), abs=1e-3)
    assert interval([7], 1) is None


@pytest.mark.parametrize("samples", [1, 16])
def test_the_interval_holds_the_true_score_19_times_in_20_when_prompts_differ_in_difficulty(samples):
    rng, held = random.Random(0), 0
    for _ in range(600):
        chances = [rng.betavariate(0.3, 0.7) for _ in range(30)]
        low, high = interval([fmean(rng.random() < p for _ in range(samples)) for p in chances], 30 * samples)
        held += low <= 0.3 <= high
    assert held / 600 == pytest.approx(0.95, abs=0.035)  # scores come in steps, so even exactly it is 93% at one sample


@pytest.mark.parametrize(
    ("won", "lost", "differ"), [(5, 0, False), (6, 0, True), (8, 2, False), (15, 4, True), (0, 0, False)]
)
def test_with_right_and_wrong_answers_the_paired_test_is_the_sign_test(won, lost, differ):
    """Its two-sided p-values are 0.063, 0.031, 0.109, 0.019 and 1."""
    first, second = [1] * won + [0] * lost + [1] * 50, [0] * won + [1] * lost + [1] * 50
    assert differ_beyond_noise(first, second) is differ


def test_the_table_gives_the_gap_closed_and_says_what_may_be_noise():
    teachers = [model("near", 30, True, range(20)), model("far", 30, True, range(20, 40))]
    students = [model("global_step_1", 25), model("global_step_2", 23)]
    lines = as_text(Evaluation({}, [model("base", 10), *teachers, *students])).splitlines()
    assert " ".join(lines[4].split()) == "sums global_step_1 40 0.625 0.470 to 0.758 75% 1,234.5 25%"
    assert lines[6:] == [
        "",
        "sums: the best student is global_step_1, but its lead over global_step_2 may be noise.",
    ]


def test_a_teacher_that_is_no_better_leaves_no_gap():
    text = as_text(Evaluation({}, [model("base", 10), model("weak", 9, True), model("global_step_1", 30)]))
    assert (
        "the teacher is not better than the untrained student" in text and "global_step_1, by more than noise" in text
    )
    assert text.splitlines()[3].count("%") == 1


def test_scores_stay_for_a_folders_first_run_and_leave_with_an_earlier_one(tmp_path):
    evaluation = Evaluation({"key": [1]}, [model("base", 10)])
    evaluation.save(tmp_path)
    open_run(tmp_path, None)
    assert evaluations_in(tmp_path) == [evaluation]
    RunFolder(tmp_path).add_launch(0, {}, {})
    open_run(tmp_path, None)
    assert evaluations_in(tmp_path) == [] and evaluations_in(next((tmp_path / "earlier").iterdir())) == [evaluation]


def test_scores_of_a_later_format_are_refused(tmp_path):
    path = Evaluation({}).save(tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        evaluations_in(tmp_path)
