from enum import IntEnum

import pytest
from pydantic import BaseModel

from verl_opd.environments.text import describe_rejection, observation_to_text, text_to_action


class Action(BaseModel):
    metadata: dict = {}


class Code(Action):
    code: str
    timeout: int = 10


class Direction(IntEnum):
    LEFT = 0
    RIGHT = 1


class Steer(Action):
    direction: Direction


class Bid(Action):
    price: float | None = None


class Move(Action):
    row: int
    column: int


class Tune(Action):
    bass: int = 0
    treble: int = 0


@pytest.mark.parametrize(
    ("action", "text", "expected"),
    [
        (Code, " print(1)\n", {"code": "print(1)"}),
        (Code, "", {"code": ""}),
        (Code, "42", {"code": "42"}),
        (Code, 'print({"a": 1})', {"code": 'print({"a": 1})'}),
        (Code, '{"code": "f()", "timeout": 1}', {"code": "f()", "timeout": 1}),
        (Code, '<think>{"code": "no"}</think>\nyes()', {"code": "yes()"}),
        (Steer, "Not 0. I go 1.", {"direction": 1}),
        (Steer, "left", {"direction": "left"}),
        (Bid, "I offer -2.5", {"price": -2.5}),
        (Move, 'Not {"row": 0}, but\n```json\n{"row": 1, "column": 2}\n```', {"row": 1, "column": 2}),
        (Move, '{"row": {"row": 1}}', {"row": {"row": 1}}),
        (Move, '{"row": 1, "col', {}),
        pytest.param(Move, '{"row":' * 20_000, {}, id="endless nesting"),
        (Tune, "louder", {"unreadable_text": "louder"}),
        (None, 'so {"any": 1}', {"any": 1}),
        (None, "hello", {"message": "hello"}),
    ],
)
def test_text_to_action(action, text, expected):
    assert text_to_action(text, action and action.model_json_schema()) == expected


@pytest.mark.parametrize(
    ("observation", "expected"),
    [
        ({"text": "Your move.", "error": None, "metadata": {"solution": 3}}, "Your move."),
        ({"stdout": "é", "stderr": "", "exit_code": 0}, "stdout: é\nexit_code: 0"),
        ({"board": [["é", None]]}, 'board: [["é", null]]'),
        ({"metadata": {}}, ""),
    ],
)
def test_observation_to_text(observation, expected):
    assert observation_to_text(observation) == expected


def test_rejection_tells_the_model_which_fields_to_give():
    error = {"message": "Invalid message", "errors": [{"loc": ["row"], "msg": "Field required"}]}
    assert describe_rejection(error, Move.model_json_schema()) == (
        "Invalid action: row: Field required. Reply with a JSON object with the fields row, column."
    )
