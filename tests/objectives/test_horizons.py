import random
import re

import pytest

from verl_opd.objectives.horizons import REPEATED, TRUNCATED, adaptive, ends_in_a_loop


@pytest.mark.parametrize(
    ("ids", "loops"),
    [
        ([], False),
        ([7] * 31, False),
        ([7] * 32, True),
        ([*range(100, 200), *[1, 2, 3] * 11, 1], True),
        ([*range(100)] * 2 + [*range(99)], False),
        ([*range(100)] * 3, True),
        ([*[1, 2] * 40, 3], False),
        ([token for number in range(40) for token in (1, 2, number + 10)], False),
    ],
)
def test_which_answers_end_in_a_loop(ids, loops):
    assert ends_in_a_loop(ids) is loops


def test_a_loop_is_what_a_regular_expression_finds_in_the_reversed_answer():
    draw, found = random.Random(0), []
    for _ in range(500):
        unit = "".join(draw.choices("ab", k=draw.randint(1, 20)))
        text = "".join(draw.choices("ab", k=draw.randint(0, 9))) + (unit * 60)[: draw.randint(20, 60)]
        patterns = (rf"(.{{{size}}})\1{{2,}}" for size in range(1, 24))
        matches = filter(None, (re.match(pattern, text[::-1]) for pattern in patterns))
        found.append(any(text[::-1][:32] == (match[1] * 32)[:32] for match in matches))
        assert ends_in_a_loop(list(text.encode())) == found[-1], text
    assert 100 < sum(found) < 400


@pytest.mark.parametrize(
    ("cut", "repeated", "tokens"), [(1, 0, 125), (0.25, 0, 125), (0.2, 0, 100), (0.4, 0.2, 100), (1, 0.3, 80)]
)
def test_adaptive_grows_for_clean_answers_that_are_cut_and_shrinks_for_loops(cut, repeated, tokens):
    assert adaptive(2, 100, {TRUNCATED: cut, REPEATED: repeated}) == tokens
