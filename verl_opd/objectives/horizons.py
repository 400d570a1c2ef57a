"""The built-in for `distillation.horizon.fn`, and the test for an answer that loops."""

import math
from collections.abc import Mapping, Sequence

HORIZON, REPEATED, TRUNCATED = "training/horizon", "training/repeated_share", "actor/distillation/truncated_share"
_LEAST_TOKENS, _LEAST_COPIES = 32, 3
LOOP_WINDOW = 2048  # the last tokens of an answer, in which a loop is sought


def adaptive(
    step: int,
    horizon: int,
    metrics: Mapping[str, float],
    *,
    factor: float = 1.25,
    reach: float = 0.25,
    loops: float = 0.2,
) -> int:
    """Shrinks by `factor` if over `loops` of the answers loop, and else grows if `reach` are cut with no loop."""
    if not (factor > 1 and 0 <= reach <= 1 and 0 <= loops <= 1):
        raise ValueError(f"factor={factor} must be above 1, and reach={reach} and loops={loops} between 0 and 1")
    if metrics[REPEATED] > loops:
        return max(1, math.floor(horizon / factor))
    return math.ceil(horizon * factor) if metrics[TRUNCATED] - metrics[REPEATED] >= reach else horizon


BUILT_INS = {"adaptive": adaptive}


def ends_in_a_loop(ids: Sequence[int]) -> bool:
    """Whether it ends with at least three copies of the same tokens, which are at least 32 in all."""
    for period in range(1, len(ids) // _LEAST_COPIES + 1):
        if ids[-1 - period] == ids[-1]:
            span = max(_LEAST_TOKENS, _LEAST_COPIES * period)
            if span <= len(ids) and ids[-span:-period] == ids[period - span :]:
                return True
    return False
