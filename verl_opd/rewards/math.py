"""A reward of 1 for the right final answer to a maths problem, and 0 for anything else."""

import importlib.util
import re
from collections.abc import Mapping
from typing import Any

from verl_opd.errors import UserError
from verl_opd.rewards.math_pool import GraderPool

# Only the grader processes import it, since it takes a second.
if importlib.util.find_spec("math_verify") is None:
    raise UserError('The math reward needs the package math-verify. Install it with `pip install "verl-opd[math]"`.')

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")
_BARE_ARGUMENT = re.compile(r"[^\s$]+")
_POOL = GraderPool()


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: object,
    extra_info: Mapping[str, Any] | None = None,
    *,
    zero_if_truncated: bool = False,
    timeout: float = 5.0,
    **_: object,
) -> float:
    """1.0 if the answer in `<answer>` tags or `\\boxed{}` equals `ground_truth`, else 0.0. Safe to call from threads.

    `timeout` is in seconds of processor time for one comparison, so a busy machine does not change a reward.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout <= 3600:
        raise UserError(f"The math reward's timeout={timeout!r} must be a number of seconds, above 0 and up to 3600.")
    if zero_if_truncated and (extra_info or {}).get("truncated"):
        return 0.0
    answer = _final_answer(solution_str)
    if not answer or ground_truth is None:
        return 0.0
    expected = _expected_answer(str(ground_truth))
    return float(answer == expected or _POOL.equivalent(expected, answer, timeout))


def _final_answer(solution: str) -> str | None:
    # The first tag counts: R1-style recipes end the rollout there, and a base model goes on to invent more questions.
    for before_closing_tag in solution.split("</answer>")[:-1]:
        _, opening_tag, tagged = before_closing_tag.rpartition("<answer>")
        if opening_tag and tagged.strip():
            return _last_box(tagged) or tagged.strip()
    return _last_box(solution)


def _expected_answer(ground_truth: str) -> str:
    """Some data sets give a worked solution: MATH boxes the result, and GSM8K puts it after ####."""
    return _last_box(ground_truth) or ground_truth.rpartition("####")[2].strip()


def _last_box(text: str) -> str | None:
    """The content of the last box; None if there is none, or if it was cut off."""
    starts = [box.end() for box in _BOX.finditer(text)]
    if not starts:
        return None
    rest = text[starts[-1] :]
    if not rest.startswith("{"):  # \boxed 7
        bare = _BARE_ARGUMENT.match(rest)
        return bare[0] if bare else None
    depth = 0
    for symbol in _BRACE_OR_ESCAPE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(symbol[0], 0)
        if depth == 0:
            return rest[1 : symbol.start()].strip()
    return None
