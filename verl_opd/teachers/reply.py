"""A teacher server's scores, and strict parsers of the two wire formats.

A reply that is wrong in any way is refused whole. Nothing is padded or guessed, since a log-prob of 0 put in a gap
would tell the student that the teacher is certain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_opd.errors import UserError

# JSON has no -inf, so vLLM sends this instead. The same value is used for every server.
IMPOSSIBLE = -9999.0

# How far rounding in a server's half-precision arithmetic may lift a log-prob above 0, or a total mass above 1.
_ROUNDING = 0.02


class TeacherError(UserError):
    """A teacher server cannot be reached, refuses a request, or sends scores that cannot be used."""


@dataclass(frozen=True)
class TeacherReply:
    """The teacher's view of R response tokens. Row i is the distribution from which token i was drawn."""

    top_ids: np.ndarray  # int32 [R, k]
    top_log_probs: np.ndarray  # float32 [R, k], likeliest first
    token_log_probs: np.ndarray  # float32 [R], of the response's own tokens


def parse_vllm_reply(body: Any, prompt_ids: Sequence[int], response_ids: Sequence[int], *, topk: int) -> TeacherReply:
    """Read the decoded answer of `POST /v1/completions` with `prompt_logprobs=topk`."""
    entries = _list_at(body, "choices", 0, "prompt_logprobs", length=len(prompt_ids) + len(response_ids))
    top_ids, top_log_probs, token_log_probs = [], [], []
    for position, (token, entry) in enumerate(zip(response_ids, entries[len(prompt_ids) :], strict=True)):
        try:
            ids = [int(key) for key in entry]
            log_probs = [_number(item["logprob"], position) for item in entry.values()]
            echoed = ids[0]
        except (AttributeError, LookupError, TypeError, ValueError):
            raise _unreadable(position) from None
        if echoed != token:
            raise _other_token(position, token, echoed)
        if len(ids) not in (topk, topk + 1):
            raise _other_count(position, topk, len(ids))
        # The actual token comes first, and is an extra item exactly when it is outside the top k. Its rank cannot
        # tell us that: tokens that tie may share a rank.
        extra = len(ids) - topk
        top_ids.append(ids[extra:])
        top_log_probs.append(log_probs[extra:])
        token_log_probs.append(log_probs[0])
    return checked_reply(top_ids, top_log_probs, token_log_probs, topk)


def parse_sglang_reply(body: Any, response_ids: Sequence[int], *, topk: int, vocab_size: int) -> TeacherReply:
    """Read the decoded answer of `POST /generate`, scored from the prompt's last token on.

    The request must have `top_logprobs_num=max(topk, 1)`. SGLang writes null for -inf and for NaN alike, and only the
    likeliest token tells them apart: a NaN spoils a whole softmax, while -inf is never the largest log-prob.
    """
    length = len(response_ids) + 1
    actuals = _list_at(body, "meta_info", "input_token_logprobs", length=length)[1:]
    tops = _list_at(body, "meta_info", "input_top_logprobs", length=length)[1:]
    top_ids, top_log_probs, token_log_probs = [], [], []
    for position, (token, actual, top) in enumerate(zip(response_ids, actuals, tops, strict=True)):
        try:
            echoed, *ids = [int(item[1]) for item in (actual, *top)]
            values = [item[0] for item in (actual, *top)]
        except (LookupError, OverflowError, TypeError, ValueError):
            raise _unreadable(position) from None
        # SGLang scores the last id of the vocabulary correctly, but echoes it as 0.
        if echoed != token and not (echoed == 0 and token >= vocab_size - 1):
            raise _other_token(position, token, echoed)
        if len(ids) != max(topk, 1):
            raise _other_count(position, max(topk, 1), len(ids))
        if values[1] is None:
            raise _not_a_number(position)
        log_probs = [IMPOSSIBLE if value is None else _number(value, position) for value in values]
        top_ids.append(ids[:topk])
        top_log_probs.append(log_probs[1 : topk + 1])
        token_log_probs.append(log_probs[0])
    return checked_reply(top_ids, top_log_probs, token_log_probs, topk)


def _list_at(body: Any, *path: str | int, length: int) -> list[Any]:
    for key in path:
        try:
            body = body[key]
        except (LookupError, TypeError):
            body = None
    if not isinstance(body, list):
        raise TeacherError(f"the reply has no {path[-1]}")
    if len(body) != length:
        raise TeacherError(f"the reply's {path[-1]} has {len(body)} entries for {length} tokens")
    return body


def _number(value: Any, position: int) -> float:
    if type(value) not in (float, int):
        raise _unreadable(position)
    return value


def checked_reply(
    top_ids: list[list[int]], top_log_probs: list[list[float]], token_log_probs: list[float], topk: int
) -> TeacherReply:
    shape = (len(token_log_probs), topk)
    if topk and not all(min(row) >= 0 and max(row) < 2**31 and len(set(row)) == topk for row in top_ids):
        raise TeacherError("the reply's top tokens are not distinct token ids")
    ids = np.array(top_ids, dtype=np.int32).reshape(shape)
    values = np.column_stack([token_log_probs, np.reshape(top_log_probs, shape)]).astype(np.float64)  # [R, 1 + k]

    spoilt = np.isnan(values).any(axis=1)
    if spoilt.any():
        raise _not_a_number(int(spoilt.argmax()))
    if (values > _ROUNDING).any():
        raise TeacherError(
            f"the reply holds the positive log-prob {values.max():.3g}. If the server returns logits, "
            "start it with --logprobs-mode raw_logprobs"
        )
    values = values.clip(IMPOSSIBLE, 0.0).astype(np.float32)
    mass = np.exp(values[:, 1:]).sum(axis=1)
    if (mass > 1 + _ROUNDING).any():
        raise TeacherError(f"the probabilities at response token {mass.argmax()} add up to {mass.max():.3g}")

    order = np.argsort(-values[:, 1:], axis=1, kind="stable")
    return TeacherReply(
        top_ids=np.take_along_axis(ids, order, axis=1),
        top_log_probs=np.take_along_axis(values[:, 1:], order, axis=1),
        token_log_probs=values[:, 0].copy(),
    )


def _unreadable(position: int) -> TeacherError:
    return TeacherError(f"the reply's entry for response token {position} is null, empty or malformed")


def _not_a_number(position: int) -> TeacherError:
    return TeacherError(f"the teacher's log-probs are NaN at response token {position}; check its weights and dtype")


def _other_token(position: int, sent: int, echoed: int) -> TeacherError:
    return TeacherError(f"the reply scores id {echoed} at response token {position}, where id {sent} was sent")


def _other_count(position: int, asked: int, received: int) -> TeacherError:
    return TeacherError(f"the reply lists {received} tokens at response token {position}, not the top {asked}")
