"""The AUROC and how often its interval covers, and the sentences below the table of fit."""

import math
import random
from dataclasses import replace
from statistics import NormalDist

import pytest

from tests.runs.test_pass_at_k import SAMPLED, model
from tests.support import fit_reference
from verl_opd.report import write_report
from verl_opd.runs.fit_table import fit_rows, fit_table
from verl_opd.runs.ranking import across_prompts, concordance, within_prompts
from verl_opd.runs.score_table import metrics_by_model, verdicts
from verl_opd.runs.scores import SAMPLING, AnswerFit, Evaluation, TeacherFit, evaluations_in

SOUND = AnswerFit("0", 0, 10, 0.3, 0.7, 0.98, 0.99, 0.3)


def evaluated(answers, name="t", settings=SAMPLED, copies=None, **fit):
    fits = [TeacherFit(name, 64, 1.0, sources={"a": answers} if answers else {}, **fit)]
    return Evaluation(settings, [model("base", [[0], [1]])], first_copies=copies or {}, fits=fits)


def pairs(right=None, wrong=None, **both):
    """A right and a wrong answer to each of 20 prompts. The teacher prefers the right one."""
    right = {"score": 1, "sampled_reverse_kl": 0.1} | (right or {})
    return [replace(SOUND, row=str(row), **both | own) for row in range(20) for own in (right, wrong or {})]


def test_the_auroc_counts_every_pair():
    draw = random.Random(0)
    for _ in range(50):
        answers = [(draw.choice([0, 0.5, 1]), draw.randint(0, 3)) for _ in range(draw.randint(1, 9))]
        assert concordance(answers) == pytest.approx(fit_reference.auroc(answers))


@pytest.mark.parametrize(("prompts", "share", "lead"), [(15, 0.5, 0), (40, 0.1, 1), (40, 0.5, 3)])
def test_the_intervals_cover(prompts, share, lead):
    """The figure is normal, and `lead` higher for a right answer. Within prompts, it also follows their difficulty."""
    draw, truth, covered = random.Random(0), NormalDist().cdf(lead / math.sqrt(2)), {"within": [], "across": []}

    def answers(count, chance, shift):
        return [(right := draw.random() < chance, draw.gauss(shift + lead * right, 1)) for _ in range(count)]

    for _ in range(200):
        chances = [draw.betavariate(2 * share, 2 - 2 * share) for _ in range(prompts)]
        within = within_prompts([answers(6, chance, 9 * chance) for chance in chances])
        across = across_prompts([answers(1, share, 0) * 3 for _ in range(prompts)])
        for name, found in (("within", within), ("across", across)):
            covered[name] += [found.low <= truth <= found.high] if found else []
    print(prompts, share, lead, {name: sum(each) / len(each) for name, each in covered.items()})
    assert all(len(each) > 180 and sum(each) >= 0.93 * len(each) for each in covered.values())


def test_a_teacher_that_only_likes_easy_prompts_gets_no_credit():
    scores = {"easy": [1, 1, 1, 0], "hard": [1, 0, 0, 0]}
    answers = [
        replace(SOUND, row=f"{row}{copy}", score=score, sampled_reverse_kl=len(row) + (row == "hard"))
        for row in scores
        for copy, score in enumerate(scores[row])
    ]
    (row,) = fit_rows(evaluated(answers, copies={answer.row: answer.row[:4] for answer in answers}))
    assert (row.auroc.value, row.auroc.prompts) == (0.5, 2)
    apart = evaluated(answers)
    assert fit_rows(apart)[0].auroc.value == 0.75 and "also reflects how hard" in fit_table(apart).notes[-1]
    assert "fit/a/auroc_across_prompts" in metrics_by_model(apart)["t"]


@pytest.mark.parametrize(
    ("answers", "sentence"),
    [
        (pairs(), None),
        (pairs(topk_reverse_kl=-1e-9), "has little to learn"),
        (pairs(topk_reverse_kl=3), "write very differently"),
        (pairs(overlap_ratio=0.4), "write very differently"),
        (pairs(teacher_mass=0.8, student_mass=0.7), "Raise distillation.distillation_loss.topk"),
        (pairs(student_mass=0.7), "tail=sampled"),
        (pairs({"sampled_reverse_kl": 0.9}), "favours the student's wrong answers"),
        (pairs()[:4], "these 2 prompt(s) do not show"),
        (pairs({"tokens": 5}), "length alone"),
        (pairs({"tokens": 50}), "length alone"),
        (pairs({"score": None}, {"score": None}), "no answer has a reward"),
        (pairs({"score": 0}), "every answer scores 0"),
        (pairs(score=1), "every answer scores 1"),
        (pairs(score=1)[:2] + pairs({"score": 0})[2:], "no two answers to one prompt differ"),
    ],
)
def test_each_sign_of_trouble_gets_its_sentence_and_no_other(answers, sentence):
    table = fit_table(evaluated(answers))
    assert [sentence in note for note in table.notes] == [True] * bool(sentence) and "-0.000" not in table.rows[0]


def test_what_was_not_read_is_named_and_names_stay_text(tmp_path):
    greedy = SAMPLED | {f"{SAMPLING}.temperature": 0}
    evaluation = evaluated(pairs(), "<b>\x1b", greedy, by_bytes=True, left_out={"They hold a video.": 3})
    evaluation.fits.append(TeacherFit("huge", 64, 1.0, failure="The card is full."))
    text = fit_table(evaluation).as_text()
    for said in ("3 answer(s) are left out. They hold a video", "by bytes", "are greedy", "huge: its fit was not"):
        assert said in text
    evaluation.save(tmp_path)
    html = write_report([tmp_path]).read_text()
    assert evaluations_in(tmp_path) == [evaluation] and "\x1b" not in text and "The card is full" in html
    assert r"<td>a</td><td>&lt;b&gt;\x1b</td><td>40</td><td>0.300</td><td>0.700</td>" in html


def test_each_candidate_is_set_against_the_student_by_itself():
    good, poor = (replace(model(name, [[right]] * 30), is_teacher=True) for name, right in (("good", 1), ("poor", 0)))
    evaluation = Evaluation(SAMPLED, [model("base", [[0]] * 30), good, poor], first_copies={})
    assert verdicts(evaluation) == ["a: the teacher poor is not better than the untrained student by more than noise."]
