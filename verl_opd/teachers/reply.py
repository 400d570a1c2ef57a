"""A teacher server's scores, and the checks that they pass, whichever way they came.

A reply that is wrong in any way is refused whole. Nothing is padded or guessed, since a log-prob of 0 put in a gap
would tell the student that the teacher is certain.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from verl_opd.errors import UserError

# JSON has no -inf, so vLLM sends this instead. The same value is used for every server.
IMPOSSIBLE = -9999.0

# How far rounding in a server's half-precision arithmetic may lift a log-prob above 0, or a total mass above 1.
ROUNDING = 0.02
# How far two forward passes of one model may differ, on average over an answer's tokens.
_BETWEEN_PASSES = 0.5


class TeacherError(UserError):
    """A sample cannot be scored: its teacher refuses it or sends scores that cannot be used."""


@dataclass(frozen=True)
class TeacherReply:
    """The teacher's view of R response tokens. Row i is the distribution from which token i was drawn."""

    top_ids: np.ndarray  # int32 [R, k]
    top_log_probs: np.ndarray  # float32 [R, k], likeliest first
    token_log_probs: np.ndarray  # float32 [R], of the response's own tokens


def checked_reply(
    top_ids: ArrayLike,
    top_log_probs: ArrayLike,
    token_log_probs: ArrayLike,
    response: ArrayLike,
    topk: int,
    *,
    from_two_passes: bool = False,
) -> TeacherReply:
    """The result shares no memory with the arguments. The tokens' own log-probs may come from a second pass."""
    sampled = np.asarray(token_log_probs, dtype=np.float32)
    ids = np.asarray(top_ids).reshape(len(sampled), topk)
    top = np.asarray(top_log_probs, dtype=np.float32).reshape(ids.shape)
    if ids.size and (ids.min() < 0 or ids.max() >= 2**31 or (np.diff(np.sort(ids, axis=1), axis=1) == 0).any()):
        raise TeacherError("the reply's top tokens are not distinct token ids")
    if (spoilt := np.isnan(top).any(axis=1) | np.isnan(sampled)).any():
        raise not_a_number(int(spoilt.argmax()))
    _require_log_probs(max(top.max(initial=0.0), sampled.max(initial=0.0)))
    ids, top, sampled = ids.astype(np.int32), top.clip(IMPOSSIBLE, 0.0), sampled.clip(IMPOSSIBLE, 0.0)
    is_sampled = ids == np.asarray(response)[:, None]
    sampled = _agreeing(sampled, top, is_sampled, from_two_passes)
    _require_one_at_most(np.exp(top).sum(axis=1) + np.exp(sampled) * ~(is_sampled.any(axis=1) | from_two_passes))
    if (np.diff(top, axis=1) > 0).any():
        order = np.argsort(-top, axis=1, kind="stable")
        ids, top = np.take_along_axis(ids, order, axis=1), np.take_along_axis(top, order, axis=1)
    return TeacherReply(ids, top, sampled)


def checked_chosen(log_probs: ArrayLike, ids: np.ndarray) -> np.ndarray:
    """float32 [R, K], of the `ids` that were asked for. Those may repeat, and −1 is an unused place."""
    values = np.asarray(log_probs, dtype=np.float32)
    if values.shape != ids.shape:
        raise TeacherError(f"the reply has the shape {values.shape} for ids of the shape {ids.shape}")
    values = np.where(ids < 0, np.float32(IMPOSSIBLE), values)
    if (spoilt := np.isnan(values).any(axis=1)).any():
        raise not_a_number(int(spoilt.argmax()))
    _require_log_probs(values.max(initial=0.0))
    order = ids.argsort(axis=1)
    is_new = np.diff(np.take_along_axis(ids, order, axis=1), axis=1, prepend=-1) > 0
    _require_one_at_most((np.exp(np.take_along_axis(values, order, axis=1)) * is_new).sum(axis=1))
    return values.clip(IMPOSSIBLE, 0.0)


def _require_log_probs(largest: float) -> None:
    if largest > ROUNDING:
        raise TeacherError(
            f"the reply holds the positive log-prob {largest:.3g}. If the server returns logits, "
            "start it with --logprobs-mode raw_logprobs"
        )


def _require_one_at_most(mass: np.ndarray) -> None:
    if (mass > 1 + ROUNDING).any():
        raise TeacherError(f"the probabilities at response token {mass.argmax()} add up to {mass.max():.3g}")


def _agreeing(sampled: np.ndarray, top: np.ndarray, is_sampled: np.ndarray, from_two_passes: bool) -> np.ndarray:
    """A token among the top k has the log-prob that stands there, and any other is no likelier than the last."""
    is_listed = np.asarray(is_sampled.any(axis=1))
    allowed = np.minimum(sampled, top.min(axis=1, initial=0.0))
    allowed[is_listed] = top[is_sampled]
    gaps = np.abs(sampled - allowed)
    if gaps.sum() > _BETWEEN_PASSES * len(gaps) if from_two_passes else (gaps > ROUNDING).any():
        row = gaps.argmax()
        raise TeacherError(
            f"the reply gives response token {row} the log-prob {sampled[row]:.3g}, but its own top {top.shape[1]} "
            f"says {'' if is_listed[row] else 'at most '}{allowed[row]:.3g}"
        )
    return allowed if from_two_passes else sampled


def not_a_number(position: int) -> TeacherError:
    return TeacherError(f"the teacher's log-probs are NaN at response token {position}; check its weights and dtype")
