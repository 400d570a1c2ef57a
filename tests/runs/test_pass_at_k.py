"""pass@k against enumeration, how often its interval covers, and what `eval` and the report say of it."""

import math
import random
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from tests.support import fit_reference
from verl_opd.report import write_report
from verl_opd.runs.pass_at_k import best_of_k, pass_rates
from verl_opd.runs.pass_table import pass_metrics, pass_table
from verl_opd.runs.score_table import rows_of
from verl_opd.runs.scores import SAMPLING, Evaluation, ModelScores, SourceScores, evaluations_in

SAMPLED = {f"{SAMPLING}.n": 8, f"{SAMPLING}.temperature": 1, "data.max_response_length": 9}


def model(name, rows, source="a"):
    """None stands for a failed reward."""
    scored = {str(row): [x for x in scores if x is not None] for row, scores in enumerate(rows)}
    by_answer = {row: scores for row, scores in scored.items() if scores}
    failed = {str(row): scores.count(None) for row, scores in enumerate(rows) if None in scores}
    every = [x for scores in scored.values() for x in scores]
    means = {row: fmean(scores) for row, scores in by_answer.items()}
    found = SourceScores(means, len(every), 1, 0, [min(every), max(every)], failed, len(rows[0]), by_answer)
    return ModelScores(name, name == "teacher", {source: found}, {})


def evaluated(*models, copies=None, **sampling):
    settings = SAMPLED | {f"{SAMPLING}.{key}": value for key, value in sampling.items()}
    return Evaluation(settings, list(models), first_copies=copies or {})


def figures(rows, k, label="pass", **options):
    found = pass_metrics(evaluated(model("base", rows), **options))["base"]
    return [found[f"eval/a/{label}@{k}{part}"] for part in ("", "/low", "/high")]


def test_the_estimator_is_the_mean_over_all_subsets():
    draw = random.Random(0)
    for count in range(1, 9):
        graded = [draw.choice([-2, 0.1, 0.5, draw.random()]) for _ in range(count)]
        for scores in (graded, *([1] * right + [0] * (count - right) for right in range(count + 1))):
            for k in range(1, count + 1):
                assert best_of_k(scores, k) == pytest.approx(fmean(map(max, combinations(scores, k))), abs=1e-12)


def test_it_is_unbiased_and_holds_for_thousands_of_answers():
    chances = [math.comb(8, right) * 0.2**right * 0.8 ** (8 - right) for right in range(9)]
    mean = sum(chance * best_of_k([1] * right + [0] * (8 - right), 4) for right, chance in enumerate(chances))
    assert mean == pytest.approx(1 - 0.8**4)
    assert best_of_k([1] * 3 + [0] * 4093, 2048) == pytest.approx(1 - math.comb(4093, 2048) / math.comb(4096, 2048))


@pytest.mark.parametrize(("prompts", "a", "b"), [(10, 0.3, 3), (30, 0.1, 0.1), (30, 5, 1), (100, 0.05, 5)])
def test_the_interval_covers(prompts, a, b):
    """Each prompt's chance is drawn from Beta(a, b)."""
    draw, trials, covered = np.random.default_rng(0), 200, dict.fromkeys((1, 4, 8), 0)
    for _ in range(trials):
        rows = (draw.random((prompts, 8)) < draw.beta(a, b, (prompts, 1))).astype(float).tolist()
        found = pass_metrics(evaluated(model("base", rows)))["base"]
        for k in covered:
            truth = 1 - math.prod((b + each) / (a + b + each) for each in range(k))
            covered[k] += found[f"eval/a/pass@{k}/low"] <= truth <= found[f"eval/a/pass@{k}/high"]
    print(prompts, a, b, {k: count / trials for k, count in covered.items()})
    assert min(covered.values()) >= 0.92 * trials


def test_copies_of_a_prompt_pool_their_answers_and_count_once():
    rows, copies = [[1.0], [-1.0], [-1.0], [-1.0], [-1.0], [-1.0]], {"1": "0", "2": "0", "3": "0", "5": "4"}
    assert figures(rows, 2, copies=copies)[0] == fit_reference.pass_at_k([1, -1, -1, -1], 2) / 2
    assert pass_table(evaluated(model("base", rows), copies=copies)).headings[2:] == ["pass@1", "pass@2"]
    assert pass_table(evaluated(model("base", rows))) is None


def test_failed_rewards_are_left_out_and_the_interval_allows_for_any_score():
    def rows(stand_in):
        return [[1, 0, 0, stand_in], [0, stand_in, stand_in, stand_in], [stand_in] * 4, *[[0, 1, 0, 0]] * 9]

    assert figures(rows(None), 2) == pytest.approx([(2 / 3 + 4.5) / 11, figures(rows(0), 2)[1], figures(rows(1), 2)[2]])
    (row,) = rows_of(evaluated(model("base", rows(None))))
    assert figures(rows(None), 1) == pytest.approx([row.score, *row.interval])


def test_graded_scores_get_the_expected_best_and_never_the_name_pass():
    rows = [[0.1, 0.5, 1, 0], [0, 0, 0.1, 0.1]]
    assert figures(rows, 4, "best")[0] == pytest.approx(0.55) and pass_rates(rows, 4) == {}
    table = pass_table(evaluated(model("base", rows), model("teacher", [[1, 0]], source="b")))
    assert table.headings[2:] == ["pass@1", "pass@2", "best@1", "best@4"] and "scores are graded" in table.notes[0]
    assert [[bool(cell) for cell in row[2:]] for row in table.rows] == [[0, 0, 1, 1], [1, 1, 0, 0]]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 1}])
def test_greedy_answers_get_a_sentence_and_no_figures(sampling):
    evaluation = evaluated(model("base", [[1, 1], [0, 0]]), **sampling)
    assert "Greedy answers" in pass_table(evaluation).as_text()
    assert not pass_table(evaluation).rows and not pass_metrics(evaluation)


def drawn(name, chances, draw):
    return model(name, (draw.random((len(chances), 16)) < np.array(chances)[:, None]).astype(float).tolist())


def test_lost_diversity_is_named_in_the_report_when_it_is_beyond_noise(tmp_path):
    draw = np.random.default_rng(0)
    chances = {"base": [0.3] * 100, "global_step_1": [0.5] * 100, "global_step_2": [0.95] * 60 + [0] * 40}
    chances |= {"global_step_3": [0.02] * 100, "teacher": chances["global_step_2"]}
    evaluation = evaluated(*(drawn(name, each, draw) for name, each in chances.items()))
    (note,) = pass_table(evaluation).notes
    assert note.startswith("a: global_step_2 has lost diversity. It raises pass@1 (0.") and "pass@16 (" in note
    evaluation.save(tmp_path)
    html = write_report([tmp_path]).read_text()
    assert evaluations_in(tmp_path) == [evaluation] and note in html and "<td>0.600 (0." in html


def test_equal_models_are_seldom_said_to_differ_in_diversity():
    draw, alarms = np.random.default_rng(0), 0
    for _ in range(60):
        chances = draw.beta(0.3, 4, 60)
        alarms += bool(pass_table(evaluated(drawn("base", chances, draw), drawn("global_step_1", chances, draw))).notes)
    assert alarms <= 2
