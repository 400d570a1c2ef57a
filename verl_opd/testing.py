"""For the tests of your own objective. It needs only torch."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from verl_opd.errors import UserError
from verl_opd.objectives.fields import BATCH_SCOPE, ROW_SCOPE
from verl_opd.objectives.made_up import RunFacts
from verl_opd.objectives.slots import DIVERGENCE, TOKEN_ADVANTAGE, TOKEN_LOSS, TOKEN_WEIGHT, read_function
from verl_opd.objectives.trial import try_function

__all__ = ["check_objective"]

_SLOTS = {"divergence": DIVERGENCE, "advantage": TOKEN_ADVANTAGE, "weight": TOKEN_WEIGHT, "loss": TOKEN_LOSS}


def check_objective(
    function: Callable[..., Any] | str,
    slot: str,
    *,
    scope: str = ROW_SCOPE,
    options: Mapping[str, Any] | None = None,
    teachers: Collection[str] = ("teacher_model",),
    columns: Mapping[str, Sequence[float]] | None = None,
    topk: int = 64,
    vocab_size: int = 1024,
    group_size: int = RunFacts.group_size,
    steps: int = RunFacts.steps,
) -> None:
    """Tries a function as a launch would. Raises AssertionError where that would refuse it, and warns where it warns.

    Args:
        function: the function, or its name as in a config.
        slot: `divergence`, `advantage`, `weight` or `loss`.
        scope: `row`, or for a weight or an advantage `batch`.
        options: its keyword-only arguments.
        teachers: the names that may follow a teacher's field.
        columns: some values of each column that it reads as `row_NAME`. Any other gets floats.
        topk, vocab_size, group_size, steps: those of the run. `group_size` is `rollout.n`.
    """
    __tracebackhide__ = True
    if slot not in _SLOTS:
        raise ValueError(f"slot={slot!r} is unknown. Choose from {', '.join(_SLOTS)}.")
    if scope not in (scopes := (ROW_SCOPE, BATCH_SCOPE) if _SLOTS[slot].scope_key else (ROW_SCOPE,)):
        raise ValueError(f"slot={slot!r} has no scope={scope!r}. Choose from {', '.join(scopes)}.")
    if isinstance(function, str):
        name, loaded = function, None
    else:
        name, loaded = f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}", function
    try:
        named = read_function(_SLOTS[slot], name, options or {}, {}, scope, teachers, loaded)
    except UserError as error:
        raise AssertionError(str(error)) from None
    run, with_options = RunFacts(group_size, steps, columns or {}), loaded and partial(loaded, **named.options)
    for finding in try_function(named, topk + 1, vocab_size, run, with_options):
        if finding.is_fatal:
            raise AssertionError(finding.text)
        warnings.warn(finding.text, stacklevel=2)
