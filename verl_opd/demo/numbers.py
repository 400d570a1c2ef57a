"""The score of `recipe=demo_cross_tokenizer`. Its questions, in `numbers_*.jsonl`, come from one model-written pattern.

GPT-2 writes " 806" as " 8" and "06", and SmolLM2 as " ", "8", "0" and "6". No held-out name or number is trained on.
"""

import re
from typing import Any


def compute_score(solution_str: str, ground_truth: str, extra_info: dict[str, Any], **_: Any) -> float:
    """1 for an answer that gives the right number and no other, and stops."""
    return float(set(re.findall(r"\d+", solution_str)) == {ground_truth} and not extra_info["truncated"])
