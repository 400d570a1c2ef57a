"""A reward of 1 for the right final answer to a maths problem, and 0 for anything else."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from verl_opd.errors import UserError
from verl_opd.rewards.final_answers import ANSWER_FORMATS, ANYWHERE, R1, accepted_answers
from verl_opd.rewards.math_pool import GraderPool
from verl_opd.rewards.thoughts import THOUGHT, after_thought

# Only the grader processes import it, since it takes a second.
if importlib.util.find_spec("math_verify") is None:
    raise UserError("The math reward needs the package math-verify. Install it with `pip install math-verify`.")

_POOL = GraderPool()


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: object,
    extra_info: Mapping[str, Any] | None = None,
    *,
    zero_if_truncated: bool = False,
    timeout: float = 5.0,
    answer_format: str = "tags_or_box",
    **_: object,
) -> float:
    """1.0 if the answer after the thought equals `ground_truth`, or any in a list of them, else 0.0. Thread-safe.

    `timeout` is in seconds of processor time for one response, so a busy machine does not change a reward.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout <= 3600:
        raise UserError(f"The math reward's timeout={timeout!r} must be a number of seconds, above 0 and up to 3600.")
    if answer_format not in ANSWER_FORMATS:
        raise UserError(f"The math reward's answer_format={answer_format} must be one of {', '.join(ANSWER_FORMATS)}.")
    extra_info = extra_info or {}
    reply = after_thought(solution_str, extra_info.get(THOUGHT))
    if not reply or (zero_if_truncated and extra_info.get("truncated")):
        return 0.0
    if answer_format == R1 and f"</think>{reply}" in solution_str:  # that format also grades how the thought ends
        reply = f"</think>{reply}"
    answer = ANSWER_FORMATS[answer_format](reply)
    accepted = accepted_answers(ground_truth)
    if not (answer and accepted):
        return 0.0
    return float(answer in accepted or _POOL.equivalent(accepted, answer, timeout, answer_format == ANYWHERE))
