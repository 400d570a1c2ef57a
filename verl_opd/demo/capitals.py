"""The score of `recipe=demo`. Its questions, in `capitals_*.jsonl`, are model-written.

Each has a system message, because under its default one the teacher often declines to answer.
"""

from typing import Any


def compute_score(solution_str: str, ground_truth: str, extra_info: dict[str, Any], **_: Any) -> float:
    """1 for an answer that is right and stops."""
    return float(ground_truth.lower() in solution_str.lower() and not extra_info["truncated"])
