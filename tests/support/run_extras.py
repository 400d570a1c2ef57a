"""Code that a user would bring to a run: a reward, a tool, and an agent loop with several outputs."""

import logging
import math
import os
import re
import time
from pathlib import Path

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from verl_opd.rewards.math import compute_score


def low_words(solution_str, **_):
    """The share of an answer's words that are among w0 to w41, half of the vocabulary."""
    words = solution_str.split()
    return sum(word[1:].isdigit() and int(word[1:]) < 42 for word in words) / max(1, len(words))


def held_up(**_):
    """Stands for a rollout that takes hours, while the run's folder has a file named `hold`."""
    folder = Path(os.environ["SPY_FOLDER"])
    while (folder / "hold").exists():
        (folder / "held").touch()
        time.sleep(0.1)
    return 0.0


_FAULTS = {
    "nan": lambda: math.nan,
    "none": lambda: None,
    "raise": lambda: {}["hint"],
    "hang": lambda: time.sleep(1e6),
    "freeze": lambda: re.match(r"(a+)+$", "a" * 99 + "b"),  # which lets no other thread run
}


def fickle(solution_str, extra_info, **_):
    """`low_words`, but for the row's `fault`. With a `once`, that strikes only the first answer to the prompt."""
    if fault := extra_info.get("fault"):
        if not (once := extra_info.get("once")):
            return _FAULTS[fault]()
        try:
            with open(struck := Path(os.environ["SPY_FOLDER"]) / f"struck_{once}", "x") as file:
                file.write(solution_str)
        except FileExistsError:
            if struck.read_text() != solution_str:  # the same answer comes again after a restart
                return low_words(solution_str)
        logging.getLogger("verl_opd.tests").warning("A reward is about to meet the fault %s.", fault)
        return _FAULTS[fault]()
    return low_words(solution_str)


def math_of_the_row(solution_str, extra_info, **arguments):
    """A tiny model cannot write maths, so the row says what it would have answered."""
    return compute_score(solution_str=extra_info["answer"], extra_info=extra_info, timeout=1, **arguments)


class SeveralOutputs(SingleTurnAgentLoop):
    """Cuts the answer in two. The row's `outputs` may ask for only the first half, or for an empty answer."""

    async def run(self, sampling_params, **row):
        whole = await super().run(sampling_params, **row)
        half = (len(whole.response_ids) + 1) // 2

        def part(start, end):
            cut = {
                name: getattr(whole, name)[start:end] for name in ("response_ids", "response_mask", "response_logprobs")
            }
            prompt = whole.prompt_ids + whole.response_ids[:start]
            return whole.model_copy(update=cut | {"prompt_ids": prompt, "reward_score": 1.0}, deep=True)

        return [part(0, half), part(half, None)][: row["outputs"]] or [part(0, 0)]


class WithoutLogProbs(SingleTurnAgentLoop):
    async def run(self, sampling_params, **row):
        return (await super().run(sampling_params, **row)).model_copy(update={"response_logprobs": None})


def letters(solution_str, **_):
    return sum(map(str.isalpha, solution_str)) / max(1, len(solution_str))
