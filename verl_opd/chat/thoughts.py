"""Thoughts as a text holds them, between tags."""

import re
from dataclasses import dataclass

Tags = tuple[str, str]
THINK: Tags = "<think>", "</think>"
_OTHER_FAMILIES: tuple[Tags, ...] = (
    ("<|channel>thought\n", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_OPENINGS = "|".join([r"<[\w:]*think\w*>", *(re.escape(opening.strip()) for opening, _ in _OTHER_FAMILIES)])
_OPEN_AT_THE_END = re.compile(rf"({_OPENINGS})\s*$")


def tags_of(template: str) -> Tags:
    return next((tags for tags in _OTHER_FAMILIES if tags[1] in template), THINK)


def open_thinking(prompt: str) -> str:
    """The `<think>` at which a prompt ends, with the white space after it; or nothing."""
    found = _OPEN_AT_THE_END.search(prompt[-100:])
    return found[0] if found else ""


@dataclass(frozen=True)
class Thought:
    """The white space beside the tags is part of `text` and `answer`."""

    text: str
    answer: str | None  # None while the thought is not closed
    was_opened: bool = True  # a model whose prompt opens the thought writes only the closing tag


def leading_thought(text: str, tags: Tags = THINK) -> Thought | None:
    opening, closing = tags[0].strip(), tags[1]
    was_opened = text.lstrip().startswith(opening)
    thought, is_closed, answer = (text.lstrip().removeprefix(opening) if was_opened else text).partition(closing)
    if was_opened or (is_closed and opening not in thought):
        return Thought(thought, answer if is_closed else None, was_opened)
    return None


def tagged(thought: Thought, tags: Tags = THINK) -> str:
    ending = "" if thought.answer is None else tags[1] + thought.answer
    return tags[0] + (thought.text.lstrip() if tags[0][-1].isspace() else thought.text) + ending


def spaced(thought: str, answer: str | None) -> Thought:
    """With the line ends that the models which write `<think>` put around it."""
    return Thought(f"\n{thought}", None) if answer is None else Thought(f"\n{thought}\n", f"\n\n{answer}")
