"""Where is it? A three-turn memory game, as an OpenEnv app.

    I put the key in the box. Where is the key?      The key is in the box.
    I put the coin in the jar. Where is the coin?    The coin is in the jar.
    Where is the key?                                The key is in the box.

Each right answer earns a third. The rows of `game_train.jsonl` and `game_val.jsonl` choose the things and the places,
from model-written word lists; the two files have no such word in common.
"""

import re
from collections.abc import Sequence
from typing import Any

from verl_opd.environments.health import require_openenv

require_openenv()

from openenv.core.env_server import Action, Environment, Observation, State, create_app  # noqa: E402

MAX_SESSIONS = 256


class Answer(Action):
    message: str


class Question(Observation):
    text: str = ""


def is_right(answer: str, thing: str, place: str) -> bool:
    """The whole answer must state the place and nothing more, so rambling that passes over it earns nothing."""
    pattern = rf"((the |your )?{re.escape(thing)} is |it is |it's )?(still )?(in |inside )?(the )?{re.escape(place)}\.?"
    return re.fullmatch(pattern, answer.strip(), flags=re.IGNORECASE) is not None


class WhereIsIt(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self._rounds: list[tuple[str, str, str]] = []  # question, thing, place
        self._answered = 0

    def reset(
        self, things: Sequence[str] = ("key", "coin"), places: Sequence[str] = ("box", "jar"), **_: Any
    ) -> Question:
        if len(things) != 2 or len(places) != 2:
            raise ValueError("the game needs two things and two places")
        self._rounds = [
            (f"I put the {thing} in the {place}. Where is the {thing}?", thing, place)
            for thing, place in zip(things, places, strict=True)
        ]
        self._rounds.append((f"Where is the {things[0]}?", things[0], places[0]))
        self._answered = 0
        return Question(text=self._rounds[0][0])

    def step(self, action: Answer, **_: Any) -> Question:
        if self._answered == len(self._rounds):
            raise ValueError("no question is open; reset the game")
        thing, place = self._rounds[self._answered][1:]
        reward = is_right(action.message, thing, place) / len(self._rounds)
        self._answered += 1
        if self._answered == len(self._rounds):
            return Question(reward=reward, done=True)
        return Question(text=self._rounds[self._answered][0], reward=reward)

    @property
    def state(self) -> State:
        return State(step_count=self._answered)


app = create_app(WhereIsIt, Answer, Question, max_concurrent_envs=MAX_SESSIONS)
