"""A user's prompt functions and a reward."""

import json
import os
import zlib
from pathlib import Path


def with_first_other(messages, row, group):
    (other,) = group
    messages[-1]["content"] += f" {row['hint']} {other['text']} {1 + (other['reward'] > 0.5)}"
    return messages


def as_text(messages, row, group):
    return messages[-1]["content"]


def twice_each_answer(messages, row, group):
    return [*messages, *({"role": "user", "content": other["text"] * 2} for other in group)]


def starts_low(solution_str, extra_info, **_):
    """Right if the first word is among w0 to w41, unless the row cannot be solved. No two texts tie."""
    number = [*solution_str.split(), ""][0][1:]
    is_right = extra_info["can_be_solved"] and number.isdigit() and int(number) < 42
    reward = is_right * (1 + zlib.crc32(solution_str.encode()) / 2**32)
    with open(Path(os.environ["SPY_FOLDER"]) / "answers.jsonl", "a") as file:
        file.write(json.dumps([extra_info["prompt"], solution_str, reward]) + "\n")
    return reward


def only_short_questions(messages, row, group):
    return messages if messages[-1]["content"].count(" ") < 3 else None


def only_when_poor(messages, answer):
    """`acc` is what the reward manager adds to a plain number."""
    assert answer["acc"] == answer["reward"] and isinstance(answer["text"], str)
    return messages if answer["reward"] < 0.5 else None
