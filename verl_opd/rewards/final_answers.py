"""Finds the final answer in a response, and the accepted answers in a row's ground truth."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")
_BARE_ARGUMENT = re.compile(r"[^\s$]+")
_MARKUP = re.compile(r"\\text\w*|\\q?quad|\\[()\[\]]|[^A-Za-z0-9]")
_BETWEEN_ALTERNATIVES = re.compile(r"or(?:maybe|perhaps|possibly)?[a-z]?", re.IGNORECASE)  # also "or x ="


def accepted_answers(ground_truth: object) -> list[str]:
    """One answer, or a list of them. In prepared data a list is JSON text, since a column has one type."""
    if isinstance(ground_truth, str):
        with suppress(ValueError, RecursionError):
            listed = json.loads(ground_truth)
            if isinstance(listed, list) and listed and all(isinstance(each, str) for each in listed):
                ground_truth = listed
    is_list = isinstance(ground_truth, Iterable) and not isinstance(ground_truth, str | bytes | dict)
    truths = ground_truth if is_list else [ground_truth]
    return [_result_of(str(truth)) for truth in truths if truth is not None]  # type: ignore[attr-defined]


def _result_of(truth: str) -> str:
    """Some data sets give a worked solution: MATH boxes the result, and GSM8K puts it after ####."""
    return _last_box(truth) or truth.rpartition("####")[2].strip()


def _in_tags_or_box(response: str) -> str | None:
    # The first tag counts: R1-style recipes end the rollout there, and a base model goes on to invent more questions.
    for before_closing_tag in response.split("</answer>")[:-1]:
        _, opening_tag, tagged = before_closing_tag.rpartition("<answer>")
        if opening_tag and tagged.strip():
            return _last_boxes(tagged) or tagged.strip()
    return _last_boxes(response)


def _in_r1_tags(response: str) -> str | None:
    """Dr. GRPO stops sampling at the first closing tag, and demands this very spacing."""
    sampled, closing_tag, _ = response.partition("</answer>")
    if not (closing_tag and "</think> <answer>" in sampled):
        return None
    tagged = sampled.rpartition("<answer>")[2]
    return _last_box(tagged) if _BOX.search(tagged) else tagged.strip()


def _last_box(text: str) -> str | None:
    """The content of the last box; None if there is none, or if it was cut off."""
    starts = [box.end() for box in _BOX.finditer(text)]
    return _argument(text[starts[-1] :])[0] if starts else None


def _last_boxes(text: str) -> str | None:
    """The last box, with those that are joined to it by "or"."""
    *earlier, last = _BOX.split(text)
    if not earlier or not (answer := _argument(last)[0]):
        return None
    alternatives = [answer]
    for piece in reversed(earlier[1:]):
        content, rest = _argument(piece)
        if not (content and _BETWEEN_ALTERNATIVES.fullmatch(_MARKUP.sub("", rest))):
            break
        alternatives.append(content)
    return r" \text{ or } ".join(reversed(alternatives))


def _argument(text: str) -> tuple[str | None, str]:
    """The LaTeX argument with which the text starts, and what follows it."""
    if not text.startswith("{"):  # \boxed 7
        bare = _BARE_ARGUMENT.match(text)
        return (bare[0], text[bare.end() :]) if bare else (None, text)
    depth = 0
    for symbol in _BRACE_OR_ESCAPE.finditer(text):
        depth += {"{": 1, "}": -1}.get(symbol[0], 0)
        if depth == 0:
            return text[1 : symbol.start()].strip(), text[symbol.end() :]
    return None, text


ANYWHERE = "anywhere"  # math-verify searches all that follows the thought
R1 = "r1"  # the end of the thought is part of this format, so it gets the whole response
ANSWER_FORMATS: dict[str, Callable[[str], str | None]] = {
    "tags_or_box": _in_tags_or_box,
    "box": _last_box,
    R1: _in_r1_tags,
    ANYWHERE: str.strip,
}
