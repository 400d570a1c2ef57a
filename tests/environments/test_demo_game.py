import asyncio
import json
from importlib.resources import files

import pytest

pytest.importorskip("openenv")

from verl_opd.environments.environment import Environment
from verl_opd.environments.health import Address
from verl_opd.environments.server import serve
from verl_opd.environments.text import observation_to_text

RESET = {"things": ["hat", "pen"], "places": ["car", "bag"]}


@pytest.fixture(scope="module")
def url():
    with serve("verl_opd.demo.game:app") as url:
        yield url


def rows(split):
    return [json.loads(line) for line in (files("verl_opd.demo") / f"game_{split}.jsonl").read_text().splitlines()]


async def play(url, reset, answers):
    environment = Environment(Address(url), max_sessions=1, timeout=30)

    async def episode(session, first):
        return [first, *[await session.step(environment.text_to_action(answer)) for answer in answers]]

    return await environment.play(reset, episode)


def test_last_question_needs_the_first_turn(url):
    turns = asyncio.run(play(url, RESET, ["car", "bag", "bag"]))

    assert [observation_to_text(turn.observation) for turn in turns] == [
        "I put the hat in the car. Where is the hat?",
        "I put the pen in the bag. Where is the pen?",
        "Where is the hat?",
        "",
    ]
    assert [(turn.reward, turn.done) for turn in turns[1:]] == [(1 / 3, False), (1 / 3, False), (0, True)]


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        ("The hat is in the car.", True),
        ("it's in the car\n", True),
        ("The hat is in the car.\nThe hat is", False),
        ("I put the hat in the car. Where is the hat?", False),
        ("The hat is not in the car.", False),
        ("The pen is in the car.", False),
        ("The hat is in the cart.", False),
        ("", False),
    ],
)
def test_only_a_plain_right_answer_is_paid(url, answer, is_right):
    assert asyncio.run(play(url, RESET, [answer]))[1].reward == is_right / 3


def test_all_held_out_rows_can_be_won_at_the_same_time(url):
    async def run():
        resets = [row["reset"] for row in rows("val")]
        return await asyncio.gather(*(play(url, reset, (reset["places"] * 2)[:3]) for reset in resets))

    assert [sum(turn.reward for turn in turns[1:]) for turns in asyncio.run(run())] == [1.0] * 16


def test_held_out_words_are_not_in_the_training_rows():
    def words(split):
        return {word for row in rows(split) for word in row["reset"]["things"] + row["reset"]["places"]}

    assert len({json.dumps(row) for row in rows("train")}) == 192
    assert not words("train") & words("val")
