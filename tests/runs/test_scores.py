"""The table of `verl-opd eval`, and its stored scores."""

import json

import pytest

from verl_opd.errors import UserError
from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder
from verl_opd.runs.history import open_run
from verl_opd.runs.score_table import as_text, rows_of, teachers_score, verdicts
from verl_opd.runs.scores import Evaluation, ModelScores, SourceScores, evaluations_in


def model(name, right, is_teacher=False, rows=range(40), source="sums", failed=()):
    by_prompt = {str(row): float(row < right) for row in rows if row not in failed}
    found = SourceScores(by_prompt, len(by_prompt), 1234.5, 0.25, [0, 1], {str(row): 1 for row in failed})
    return ModelScores(name, is_teacher, {source: found}, {}, "grade() returned nan." if failed else None)


def evaluated(*models, copies=None):
    return Evaluation({}, list(models), first_copies={str(row): str(first) for row, first in (copies or {}).items()})


def test_copies_of_a_prompt_count_once():
    """As AIME files are shipped: 30 problems, 32 times each."""
    copies = {row: row - row % 32 for row in range(960) if row % 32}
    models = model("base", 6 * 32, rows=range(960)), model("global_step_1", 7 * 32, rows=range(960))
    base, _ = rows_of(evaluated(*models, copies=copies))
    assert (base.prompts, base.score) == (30, 0.2) and base.interval == pytest.approx((0.095, 0.373), abs=0.006)
    assert verdicts(evaluated(*models, copies=copies)) == [
        "sums: its 960 rows hold 30 distinct prompt(s), and each of those counts once.",
        "sums: the best student is global_step_1, but its lead over base may be noise.",
    ]


def test_a_prompt_with_more_copies_weighs_no_more_except_beside_a_runs_validation():
    evaluation = evaluated(model("teacher", 3, True, range(4)), copies={1: 0, 2: 0})
    assert (rows_of(evaluation)[0].score, teachers_score(evaluation, "sums")) == (0.5, 0.75)


def test_failed_answers_are_counted_and_cannot_decide_a_comparison():
    base, whole = model("base", 10), model("global_step_1", 16)
    assert verdicts(evaluated(base, whole)) == ["sums: the best student is global_step_1, by more than noise."]
    evaluation = evaluated(model("base", 10, failed=range(36, 40)), whole)
    row = rows_of(evaluation)[0]
    assert (row.score, row.cells()[-1]) == (10 / 36, "4")
    if_all_wrong, if_all_right = (rows_of(evaluated(model("base", right)))[0].interval for right in (10, 14))
    assert row.interval == pytest.approx((if_all_wrong[0], if_all_right[1]))
    comparison, failures = verdicts(evaluation)
    assert "may be noise" in comparison and "4 answer(s) failed" in failures and "grade() returned nan" in failures


def test_a_prompt_keeps_the_answers_whose_reward_did_not_fail():
    some = SourceScores({"0": 1.0, "1": 0.5}, 5, 1, 0, [0, 1], {"0": 3}, 4)
    none = SourceScores({}, 0, 1, 0, [], {"2": 4}, 4)
    rows = rows_of(evaluated(ModelScores("base", False, {"a": some, "b": none}, {}), copies={1: 0}))
    assert [(row.prompts, row.score, row.cells()[-1]) for row in rows] == [(1, 0.6, "3"), (1, None, "4")]


def test_a_model_with_no_success_is_judged_on_the_scale_that_the_others_show():
    def scoring(name, best):
        found = SourceScores({str(row): best * (row < 9) for row in range(30)}, 30, 1, 0, [0, best])
        return ModelScores(name, False, {"a": found}, {})

    assert rows_of(evaluated(scoring("base", 0), scoring("global_step_1", 100)))[0].interval[1] > 10


def test_escapes_in_names_do_not_reach_the_terminal():
    source = "é\x1b[2J\n\x9b\u202e"
    text = as_text(evaluated(model("base", 9, source=source), model("t\x07", 9, True, source=source)))
    assert text.replace("\n", "").isprintable() and text.count(r"é\x1b[2J\n\x9b\u202e") == 3
    assert len({len(line) for line in text.splitlines()[:3]}) == 1


def test_scores_that_do_not_say_which_rows_repeat_get_no_interval_and_no_verdict(tmp_path):
    """The file has all the fields that the first `eval` stored."""

    def stored(name, right):
        by_prompt = {str(row): float(row < right) for row in range(960)}
        found = {"by_prompt": by_prompt, "answers": 3840, "mean_length": 9.0, "truncated_share": 0.0}
        return {"name": name, "is_teacher": name == "teacher", "sources": {"aime": found}, "metrics": {}}

    sampling = {f"actor_rollout_ref.rollout.val_kwargs.{key}": 4 for key in ("n", "temperature")}
    content = {"version": 1, "settings": sampling | {"data.max_response_length": 9}, "time": "2026-12-31T00:00:00"}
    content["models"] = [stored("base", 192), stored("teacher", 320), stored("global_step_1", 224)]
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores/2026-12-31T00-00-00.json").write_text(json.dumps(content))
    html = write_report([tmp_path]).read_text()
    assert "<td>global_step_1</td><td>960</td><td>0.233</td><td></td><td>25%</td>" in html
    assert "their noise is unknown" in html and "than noise" not in html


def test_the_table_gives_the_gap_closed_and_says_what_may_be_noise():
    teachers = [model("near", 30, True, range(20)), model("far", 30, True, range(20, 40))]
    students = [model("global_step_1", 25), model("global_step_2", 23)]
    lines = as_text(evaluated(model("base", 10), *teachers, *students)).splitlines()
    assert " ".join(lines[4].split()) == "sums global_step_1 40 0.625 0.468 to 0.760 75% 1,234.5 25% 0"
    assert lines[6:] == [
        "",
        "sums: the best student is global_step_1, but its lead over global_step_2 may be noise.",
    ]


def test_a_teacher_that_is_no_better_leaves_no_gap():
    text = as_text(evaluated(model("base", 10), model("weak", 9, True), model("global_step_1", 30)))
    assert (
        "the teacher is not better than the untrained student" in text and "global_step_1, by more than noise" in text
    )
    assert text.splitlines()[3].count("%") == 1


def test_scores_stay_for_a_folders_first_run_and_leave_with_an_earlier_one(tmp_path):
    evaluation = Evaluation({"key": [1]}, [model("base", 10, failed=[3])], first_copies={"1": "0"})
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
