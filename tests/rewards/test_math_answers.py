"""What the math reward calls equal: numbers of any size, variables, hedges, lists, and each paper's format."""

import random
from decimal import Decimal

import numpy
import pytest

from verl_opd.errors import UserError
from verl_opd.rewards.math import compute_score


def boxed(truth, answer):
    return compute_score("any", rf"So \boxed{{{answer}}}.", truth)


def spellings(digits, exponent):
    """Of digits × 10^exponent, where digits is a Decimal from 1 to 10."""
    value = digits.scaleb(exponent)
    numerator, denominator = value.as_integer_ratio()
    return [
        f"{value:f}",
        f"{digits}e{exponent}",
        f"{digits}E{exponent:+03d}",
        rf"{digits} \times 10^{{{exponent}}}",
        rf"{digits.scaleb(1):f}\cdot10^{{{exponent - 1}}}",
        f"{digits} x 10^{exponent}",
        rf"\frac{{{numerator}}}{{{denominator}}}",
        f"{numerator * 3}/{denominator * 3}",
    ]


@pytest.mark.parametrize("exponent", range(-40, 41))
def test_each_spelling_of_a_number_scores_1_and_a_number_1_percent_away_scores_0(exponent):
    rng = random.Random(exponent)
    digits, sign = Decimal(rng.randrange(1000, 9900)).scaleb(-3), rng.choice(["", "-"])
    right, wrong = spellings(digits, exponent), spellings(digits * Decimal(rng.choice(["0.99", "1.01"])), exponent)
    for answer, other in zip(right, wrong, strict=True):
        truth = sign + rng.choice(right)
        assert (boxed(truth, sign + answer), boxed(truth, sign + other)) == (1, 0), (truth, answer, other)


@pytest.mark.parametrize(
    ("truth", "answer"),
    [
        (r"8.224 \times 10^{-19}", r"3.1 \times 10^{-19}"),
        ("0.0000002", "0.0000004"),
        ("0", "0.0000004"),
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
        (r"\frac{1}{2^{999}}", r"\frac{1}{2^{999}+1}"),
        (r"\pi \cdot 10^{-30}", r"e \cdot 10^{-30}"),
        ("2^{99}", "2^{99}+1"),
        ("1234567.0", "1234568"),
        ("0.33", r"\frac13"),
        (r"x = 2 \times 10^{-19}", r"x = 4 \times 10^{-19}"),
        (r"x < 2 \times 10^{-19}", r"x < 4 \times 10^{-19}"),
        (r"(1, 2 \times 10^{-19})", r"(1, 4 \times 10^{-19})"),
        (r"\{0.0000002, 1\}", r"\{1, 0.0000004\}"),
        (r"\begin{pmatrix} 0.0000002 \\ 1 \end{pmatrix}", r"\begin{pmatrix} 0.0000004 \\ 1 \end{pmatrix}"),
        (r"x + 2 \times 10^{-19}", r"x + 4 \times 10^{-19}"),
        ("6m", "6"),
        (r"\frac{1}{2}t", "0.5"),
        ("6 m", "6 s"),
        ("1 2", "12"),
    ],
)
def test_these_differ_either_way_round(truth, answer):
    assert (boxed(truth, answer), boxed(answer, truth)) == (0, 0)


@pytest.mark.parametrize(
    ("truth", "answer"),
    [
        (r"8.7 \times 10^{8}", "870000000"),
        (r"8.7 \times 10^{8}", "870,000,000"),
        ("E_{1},E_{2}", "E_{1}, E_{2}"),
        ("0.333333", r"\frac13"),
        ("1.414214", r"\sqrt2"),
        (r"1.26765 \times 10^{30}", "2^{100}"),
        (r"\sqrt{2}+\sqrt{3}", r"\sqrt{5+2\sqrt6}"),
        (r"\sin^2 1 + \cos^2 1 - 1", "0"),
        (r"\frac{1+i}{2}", "0.5+0.5i"),
        (r"(1, 2.5e-19)", r"(1, 2.5 \times 10^{-19})"),
        (r"[0.5, \infty)", r"[\frac12, \infty)"),
        (r"\begin{pmatrix} 0.333333 \\ 1 \end{pmatrix}", r"\begin{pmatrix} \frac13 \\ 1 \end{pmatrix}"),
        ("0.1x + 0.2x", "0.3x"),
        ("(2e-1)", "-1 + 2e"),
        ("6m", "6 m"),
        ("2m", "m + m"),
        ("6", "6 m"),
        ("6", r"6 \text{ m}"),
        ("6", "6cm"),
    ],
)
def test_these_are_equal_either_way_round(truth, answer):
    assert (boxed(truth, answer), boxed(answer, truth)) == (1, 1)


@pytest.mark.parametrize(
    "answer",
    [
        *("not 5", r"\text{not } 5", "It isn't 5", "more than 5", "at least 5", "probably 5", r"x \neq 5"),
        *("either 3 or 5", "maybe 3 or 4 or 5", "5 or 3", r"3 \text{ or } 5", "x = 3 or x = 5", "It is 3, or it is 5"),
        *("one of 3, 4, 5", "The answer is one of $3$, $5$", "answers 3 and 5"),
    ],
)
def test_a_hedged_answer_scores_0(answer):
    assert (boxed("5", answer), compute_score("any", f"<answer>{answer}</answer>", "5")) == (0, 0)


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        (r"It is $\boxed{3}$ or $\boxed{5}$.", "5", 0),
        (r"<answer>\(x = \boxed{3}\), or maybe \(x = \boxed{5}\)</answer>", "5", 0),
        (r"It is $\boxed{3}$ or $\boxed{5}$.", "5, 3", 1),
        (r"\boxed{\frac12} or \boxed{0.5}", "1/2", 1),
        (r"\boxed{3} was for the wrong door. \boxed{5}", "5", 1),
        ("<answer>The roots are 3 or 5.</answer>", "3, 5", 1),
        ("<answer>The sum of the 3 numbers is 5.</answer>", "5", 1),
        ("<answer>There are 5 ways to do so.</answer>", "5", 1),
        ("<answer>So the result is 2 + 3 = 5</answer>", "x = 5", 1),
        ("<answer>She has 5 apples, which is a lot.</answer>", "5", 1),
        ("<answer>She has 5 apples.</answer>", "5", 1),
        (r"<answer>The charge is 1.6e-19.</answer>", r"1.6 \times 10^{-19}", 1),
        (r"\boxed{x < 1 \text{ or } x > 2}", r"x<1 \text{ or } x>2", 1),
        (r"\boxed{\text{Never true}}", "never true", 1),
    ],
)
def test_alternatives_count_only_where_the_truth_has_them(response, truth, score):
    assert compute_score("any", response, truth) == score


@pytest.mark.parametrize("truth", [["3", r"\frac12"], (3, 0.5), numpy.array(["3", "1/2"]), '["3", "1/2"]'], ids=repr)
def test_any_of_several_accepted_answers_scores(truth):
    assert [boxed(truth, answer) for answer in ("3", "0.5", "4", "3, 0.5")] == [1, 1, 0, 0]


def test_an_interval_is_no_list_of_answers():
    assert [boxed("[1, 2]", answer) for answer in ("[1,2]", "1")] == [1, 0]


@pytest.mark.parametrize(
    ("response", "scoring_formats"),
    [
        ("Easy. </think> <answer> 42 </answer>", "tags_or_box r1 anywhere"),
        (r"Easy. </think> <answer> \boxed{42} </answer>", "tags_or_box r1 box anywhere"),
        ("Easy. </think> <answer>42</answer>\nUser: </think> <answer>7</answer>", "tags_or_box r1"),
        ("Easy. </think><answer> 42 </answer>", "tags_or_box anywhere"),
        ("<answer> 42 </answer> </think> <answer> 42 </answer>", "tags_or_box r1 anywhere"),
        ("Easy. </think> <answer> 42", "anywhere"),
        (r"\boxed{42}", "tags_or_box box anywhere"),
        ("The final answer is 42.", "anywhere"),
        ("The final answer is 41.", ""),
    ],
)
def test_each_format_takes_the_answer_where_its_source_does(response, scoring_formats):
    names = ("tags_or_box", "box", "r1", "anywhere")
    assert {name for name in names if compute_score("", response, "42", answer_format=name)} == {
        *scoring_formats.split()
    }


def test_an_unknown_format_is_an_error():
    with pytest.raises(UserError, match="answer_format=boxed must be one of tags_or_box, box, r1, anywhere"):
        compute_score("", "", "42", answer_format="boxed")


@pytest.mark.parametrize(
    "response",
    [r"\boxed{9^{9^{9^9}}}", r"\boxed{1} or " * 20_000 + r"\boxed{3}", r"\boxed{" * 20_000, "<answer>" * 20_000],
    ids=["tower", "alternatives", "boxes", "tags"],
)
def test_a_pathological_answer_costs_one_time_limit_however_many_answers_are_accepted(response, caplog):
    assert compute_score("any", response, ["2", "4", "6"], timeout=0.5) == 0
    assert caplog.text.count("ran out of time") <= 1
