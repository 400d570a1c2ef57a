"""The bytes of vLLM's and SGLang's replies, decoded into arrays.

A long reply is 100 MB of JSON. It is first only split into positions. Each position of the response is then decoded by
itself, so that the prompt's are skipped, few Python objects live at once, and other threads get the GIL in between.
"""

import io
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.json import Decoder

from verl_opd.teachers.reply import IMPOSSIBLE, TeacherError, TeacherReply, checked_chosen, checked_reply, not_a_number

Body = bytes | bytearray


class _VllmItem(Struct, gc=False):
    logprob: float | None


class _VllmChoice(Struct):
    prompt_logprobs: list[Raw] | None = None


class _VllmReply(_VllmChoice):
    """The route for token ids has the scores at its top, and the one for completions in its first choice."""

    choices: list[_VllmChoice] = []


class _VllmChosen(Struct):
    prompt_token_id_logprobs: bytes | None = None  # an .npy file, in base64


class _SglangItem(Struct, array_like=True, gc=False):
    logprob: float | None
    token: int


class _SglangScores(Struct):
    input_token_logprobs: list[Raw] | None = None
    input_top_logprobs: list[Raw] | None = None
    # msgspec reads base64 as bytes.
    input_top_logprobs_val_flat_b64: bytes | None = None
    input_top_logprobs_idx_flat_b64: bytes = b""
    input_top_logprobs_val_flat_b64_dtype: str = "float32"
    input_top_logprobs_idx_flat_b64_dtype: str = "int32"
    input_top_logprobs_shape: tuple[int, int] = (0, 0)
    input_top_logprobs_null_prefix: int = 1


class _SglangReply(Struct):
    meta_info: _SglangScores = msgspec.field(default_factory=_SglangScores)


_VLLM_POSITION = Decoder(dict[int, _VllmItem])
_SGLANG_ITEM, _SGLANG_POSITION = Decoder(_SglangItem), Decoder(list[_SglangItem])


class _TopK:
    """Filled row by row. `struct` writes Python's numbers twice as fast as numpy does."""

    def __init__(self, rows: int, width: int) -> None:
        self.ids, self.log_probs = np.empty((rows, width), np.int32), np.empty((rows, width), np.float32)
        self._ids, self._log_probs = struct.Struct(f"{width}i"), struct.Struct(f"{width}f")

    def fill(self, row: int, ids: Iterable[int], log_probs: Sequence[float | None]) -> None:
        try:
            self._ids.pack_into(self.ids.data, row * self._ids.size, *ids)
        except struct.error:
            raise _unreadable(row) from None
        try:
            self._log_probs.pack_into(self.log_probs.data, row * self._log_probs.size, *log_probs)
        except struct.error:
            self.log_probs[row] = log_probs  # None becomes NaN


def decode_vllm(body: Body, prompt_length: int, response: list[int], topk: int) -> TeacherReply:
    """A position maps ids to log-probs: the top k, and the actual token if it is not among them, in any order."""
    positions = _of_length(_vllm_positions(body), "prompt_logprobs", prompt_length + len(response))
    top, sampled = _TopK(len(response), topk), np.empty(len(response), np.float32)
    for row, (token, raw) in enumerate(zip(response, positions[prompt_length:], strict=True)):
        items = _position(_VLLM_POSITION, raw, row)
        if token not in items:
            raise _other_token(row, token, next(iter(items)))
        if len(items) not in (topk, topk + 1):
            raise _other_count(row, topk, len(items))
        sampled[row] = items[token].logprob
        # Its rank would not tell: tokens that tie may share one.
        if len(items) > topk:
            del items[token]
        top.fill(row, items, [item.logprob for item in items.values()])
    return checked_reply(top.ids, top.log_probs, sampled, response, topk)


def decode_vllm_chosen(body: Body, ids: np.ndarray) -> np.ndarray:
    if (array := _split(body, _VllmChosen).prompt_token_id_logprobs) is None:
        raise TeacherError("the reply has no prompt_token_id_logprobs")
    try:
        return checked_chosen(np.load(io.BytesIO(array), allow_pickle=False), ids)
    except (ValueError, EOFError):
        raise TeacherError("the reply's prompt_token_id_logprobs are no array of numbers") from None


def vllm_skipped_the_prompt(body: Body) -> bool:
    """For a prompt of two tokens or more."""
    return bytes((_vllm_positions(body) or [])[1]) == b"null"


def _vllm_positions(body: Body) -> list[Raw] | None:
    reply = _split(body, _VllmReply)
    return next(
        (part.prompt_logprobs for part in (reply, *reply.choices[:1]) if part.prompt_logprobs is not None), None
    )


def decode_sglang(body: Body, response: list[int], topk: int, vocab_size: int) -> TeacherReply:
    """The request must score from the prompt's last token on, with `top_logprobs_num=max(topk, 1)`.

    SGLang writes null for -inf and for NaN alike, and only the likeliest token tells them apart: a NaN spoils a whole
    softmax, while -inf is never the largest log-prob.
    """
    scores, width = _split(body, _SglangReply).meta_info, max(topk, 1)
    actuals = _of_length(scores.input_token_logprobs, "input_token_logprobs", len(response) + 1)[1:]
    read_top = _nested_top if scores.input_top_logprobs_val_flat_b64 is None else _flat_top
    ids, top = read_top(scores, len(response), width)
    sampled = np.empty(len(response), np.float32)
    for row, (token, raw) in enumerate(zip(response, actuals, strict=True)):
        actual = _position(_SGLANG_ITEM, raw, row)
        # SGLang scores the last id of the vocabulary correctly, but echoes it as 0.
        if actual.token != token and not (actual.token == 0 and token >= vocab_size - 1):
            raise _other_token(row, token, actual.token)
        sampled[row] = IMPOSSIBLE if actual.logprob is None else actual.logprob
    if (spoilt := np.isnan(top[:, 0])).any():
        raise not_a_number(int(spoilt.argmax()))
    reply = checked_reply(ids, np.nan_to_num(top, nan=IMPOSSIBLE), sampled, response, width)
    return TeacherReply(reply.top_ids[:, :topk], reply.top_log_probs[:, :topk], reply.token_log_probs)


def sglang_sent_arrays(body: Body) -> bool:
    return _split(body, _SglangReply).meta_info.input_top_logprobs_val_flat_b64 is not None


def _nested_top(scores: _SglangScores, rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    top = _TopK(rows, width)
    for row, raw in enumerate(_of_length(scores.input_top_logprobs, "input_top_logprobs", rows + 1)[1:]):
        items = _position(_SGLANG_POSITION, raw, row)
        if len(items) != width:
            raise _other_count(row, width, len(items))
        top.fill(row, [item.token for item in items], [item.logprob for item in items])
    return top.ids, top.log_probs


def _flat_top(scores: _SglangScores, rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    ids, top = scores.input_top_logprobs_idx_flat_b64, scores.input_top_logprobs_val_flat_b64 or b""
    types = scores.input_top_logprobs_idx_flat_b64_dtype, scores.input_top_logprobs_val_flat_b64_dtype
    form = scores.input_top_logprobs_shape, scores.input_top_logprobs_null_prefix, types
    if form != ((rows, width), 1, ("int32", "float32")) or not len(ids) == len(top) == 4 * rows * width:
        raise TeacherError(
            f"the reply's arrays are not those of {rows} tokens and the top {width}: they have {len(ids)} and "
            f"{len(top)} bytes, and their shape, null prefix and types are {form}"
        )
    return np.frombuffer(ids, "<i4").reshape(rows, width), np.frombuffer(top, "<f4").reshape(rows, width)


def _split(body: Body, kind: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise TeacherError(f"the reply has no scores where they belong ({error})") from None
    except msgspec.DecodeError:
        # Python's own encoder writes these two, which are not JSON.
        if b"NaN" in body or b"-Infinity" in body:
            return _split(body.replace(b"NaN", b"null").replace(b"-Infinity", b"%d" % IMPOSSIBLE), kind)
        raise TeacherError("the reply is not JSON") from None


def _of_length(positions: list[Raw] | None, name: str, length: int) -> list[Raw]:
    if positions is None:
        raise TeacherError(f"the reply has no {name}")
    if len(positions) != length:
        raise TeacherError(f"the reply's {name} has {len(positions)} entries for {length} tokens")
    return positions


def _position(decoder: Decoder[Any], raw: Raw, row: int) -> Any:
    try:
        if items := decoder.decode(raw):
            return items
    except msgspec.DecodeError:
        pass
    raise _unreadable(row)


def _unreadable(position: int) -> TeacherError:
    return TeacherError(f"the reply's entry for response token {position} is null, empty or malformed")


def _other_token(position: int, sent: int, echoed: int) -> TeacherError:
    return TeacherError(f"the reply scores id {echoed} at response token {position}, where id {sent} was sent")


def _other_count(position: int, asked: int, received: int) -> TeacherError:
    return TeacherError(f"the reply lists {received} tokens at response token {position}, not the top {asked}")
