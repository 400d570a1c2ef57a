"""Picks the answers to show, and shades each token by how much the teacher disagrees with it."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import NamedTuple

from verl_opd.report.formatting import short_number
from verl_opd.report.runs import Run
from verl_opd.runs.folder import Sample, Step

# In nats. Fixed, so that a shade means the same in every answer, step and run.
SHADE_THRESHOLDS = (0.25, 1.0, 2.0, 4.0)
_MAX_PROMPTS = 8
# The end of a long answer shows whether it stops or loops.
_HEAD_TOKENS, _TAIL_TOKENS = 1500, 500
_PROMPT_END_CHARACTERS = 2000
# Control characters become their printable symbols; a line feed also keeps its effect.
_VISIBLE = {code: chr(0x2400 + code) for code in range(32)} | {ord("\n"): "↵\n", ord("\t"): "\t"}


class Token(NamedTuple):
    text: str
    shade: str  # a class of the style sheet
    value: str


@dataclass(frozen=True)
class Answer:
    step: int
    reward: float | None
    length: int  # the least that it can be, if the end is not known
    end_is_known: bool
    mean_disagreement: float | None
    head: list[Token]
    omitted: int
    tail: list[Token]


@dataclass(frozen=True)
class Example:
    prompt: str
    answers: list[Answer]  # in order of step


def validation_examples(run: Run) -> list[Example]:
    """The last validation's answers, each after the first validation's answer to the same prompt."""
    compared = [(step.step, step.samples_by_prompt("val")) for step in run.with_validation_samples]
    if not compared:
        return []
    return [
        Example(_shortened(prompt), [_answer(step, found[prompt]) for step, found in compared if prompt in found])
        for prompt in list(compared[-1][1])[:_MAX_PROMPTS]
    ]


def latest_examples(steps: list[Step], split: str) -> list[Example]:
    """The answers of the last step that kept any."""
    return [
        Example(_shortened(prompt), [_answer(step.step, sample)])
        for step in steps[-1:]
        for prompt, sample in list(step.samples_by_prompt(split).items())[:_MAX_PROMPTS]
    ]


def _answer(step: int, sample: Sample) -> Answer:
    scored = list(zip_longest(sample.tokens, sample.disagreement[: len(sample.tokens)]))
    length, mean = sample.known_length, sample.mean_disagreement
    if mean is None and (finite := [value for _, value in scored if value is not None and math.isfinite(value)]):
        mean = fmean(finite)
    if length is None:  # a tail would pass for the end
        head, tail = scored, []
    else:
        gap_at = min(_HEAD_TOKENS, len(scored)) if sample.gap_at is None else sample.gap_at
        head, tail = scored[:gap_at][:_HEAD_TOKENS], scored[gap_at:][-_TAIL_TOKENS:]
    return Answer(
        step=step,
        reward=sample.reward,
        length=length or len(scored),
        end_is_known=length is not None,
        mean_disagreement=mean,
        head=[_token(*pair) for pair in head],
        omitted=(length or len(scored)) - len(head) - len(tail),
        tail=[_token(*pair) for pair in tail],
    )


def _token(text: str, disagreement: float | None) -> Token:
    text = text.translate(_VISIBLE)
    if disagreement is None or math.isnan(disagreement):
        return Token(text, "unscored", "not scored")
    level = bisect_right(SHADE_THRESHOLDS, abs(disagreement))
    shade = "agree" if level == 0 else f"{'against' if disagreement > 0 else 'for'}{level}"
    return Token(text, shade, short_number(round(disagreement, 2)))


def _shortened(prompt: str) -> str:
    omitted = len(prompt) - 2 * _PROMPT_END_CHARACTERS
    if omitted <= 0:
        return prompt.strip()
    return f"{prompt[:_PROMPT_END_CHARACTERS]}\n[{omitted:,} characters not shown]\n{prompt[-_PROMPT_END_CHARACTERS:]}"
