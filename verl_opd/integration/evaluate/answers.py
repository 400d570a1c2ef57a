"""The untrained student's answers that the teachers read, and which ones those are."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from verl_opd.integration.evaluate.repeats import Row, source_of
from verl_opd.integration.rollout.teacher_prompts import Context

AnswerId = tuple[str, int]  # a row's uid, and the number of the answer to it
_ENOUGH_FOR_A_PROMPT = 8


@dataclass(frozen=True)
class Answer:
    row: Row
    outputs: list[tuple[Any, Context]]  # of the agent loop
    score: float | None
    shown: dict[str, Any] | None  # its text and reward, for a `prompt_fn`; None if the reward failed


def chosen_answers(rows: Sequence[Row], per_row: int, first_copies: Mapping[str, str], most: int) -> set[AnswerId]:
    """All, or else several answers each to prompts that are drawn from the data sources in turn."""
    sources: dict[str, dict[str, list[AnswerId]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        sources[source_of(row)][first_copies.get(row["uid"], row["uid"])] += [(row["uid"], n) for n in range(per_row)]
    drawn = (random.Random(0).sample(list(each.values()), len(each)) for each in sources.values())
    prompts = [answers for answers in chain.from_iterable(zip_longest(*drawn)) if answers]
    per_prompt = None if len(rows) * per_row <= most else max(_ENOUGH_FOR_A_PROMPT, most // len(prompts))
    return set([answer for answers in prompts for answer in answers[:per_prompt]][:most])
