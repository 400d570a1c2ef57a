"""A teacher behind a vLLM or SGLang server: the check at launch, and the client that scores responses."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from verl_opd.teachers.connection import RequestRefused, TeacherConnection
from verl_opd.teachers.reply import TeacherError, TeacherReply, parse_sglang_reply, parse_vllm_reply

# What `probe` has scored: ids that every vocabulary has.
PROBE_IDS = [1, 2, 3]

_CONTEXT_FLAG = {"vllm": "--max-model-len", "sglang": "--context-length"}
# The part of its context that a server keeps from the input. vLLM insists on generating one token.
_RESERVED_TOKENS = {"vllm": 1, "sglang": 7}


@dataclass(frozen=True)
class ServerInfo:
    kind: Literal["vllm", "sglang"]
    model: str  # the name under which the server knows the teacher


class TeacherClient:
    """Scores responses with a served teacher. Picklable; each copy has its own limit on concurrent requests.

    `vocab_size` bounds the ids that are sent. The ids that come back may be any in the server's vocabulary.
    """

    def __init__(
        self,
        url: str,
        info: ServerInfo,
        *,
        vocab_size: int,
        topk: int,
        max_concurrency: int,
        timeout: float,
        retries: int,
    ) -> None:
        self.info = info
        self.vocab_size = vocab_size
        self.topk = topk
        self._connection = TeacherConnection(url, max_concurrency=max_concurrency, timeout=timeout, retries=retries)

    @property
    def retried(self) -> int:
        """How many requests have been sent again so far."""
        return self._connection.retried

    @retried.setter
    def retried(self, count: int) -> None:
        self._connection.retried = count

    async def score(self, prompt_ids: Sequence[int], response_ids: Sequence[int]) -> TeacherReply:
        """The teacher's log-probs at each response token. Raises TeacherError once the retries are used up."""
        prompt, response = [int(token) for token in prompt_ids], [int(token) for token in response_ids]
        if not prompt:
            raise TeacherError("A teacher server cannot score a response to an empty prompt.")
        for token in prompt + response:
            # An id equal to the vocabulary size kills a vLLM server, for every job that shares it.
            if not 0 <= token < self.vocab_size:
                raise TeacherError(
                    f"Token id {token} is outside the teacher's vocabulary of {self.vocab_size}, so it was not sent. "
                    "Student and teacher need the same tokenizer."
                )
        if not response:
            shape = (0, self.topk)
            return TeacherReply(np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty(0, np.float32))
        return await _score(self._connection, self.info, prompt, response, topk=self.topk, vocab_size=self.vocab_size)

    async def close(self) -> None:
        await self._connection.close()


def probe(url: str, *, model_path: str, context_length: int, topk: int, timeout: float) -> ServerInfo:
    """Check that the server has this model and can score `context_length` tokens with the top `topk` at each."""
    connection = TeacherConnection(url, max_concurrency=1, timeout=timeout, retries=2)

    async def check() -> ServerInfo:
        try:
            kind, cards = await _describe_server(connection)
            card = _find_model(cards, model_path, connection.url)
            info = ServerInfo(kind, card["id"])
            _check_context(info, card.get("max_model_len"), context_length, connection.url)
            await _check_scoring(connection, info, topk)
            return info
        finally:
            await connection.close()

    # On a thread of its own, in case the caller is inside an event loop.
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(asyncio.run, check()).result()


async def _score(
    connection: TeacherConnection,
    info: ServerInfo,
    prompt: list[int],
    response: list[int],
    *,
    topk: int,
    vocab_size: int,
) -> TeacherReply:
    if info.kind == "vllm":
        payload = {"model": info.model, "prompt": prompt + response, "max_tokens": 1, "prompt_logprobs": topk}
        parse = partial(parse_vllm_reply, prompt_ids=prompt, response_ids=response, topk=topk)
        return await connection.request("/v1/completions", payload, parse)
    payload = {
        "input_ids": prompt + response,
        "sampling_params": {"max_new_tokens": 0},
        "return_logprob": True,
        # The first token that SGLang reports never has a score.
        "logprob_start_len": len(prompt) - 1,
        "top_logprobs_num": max(topk, 1),
    }
    parse = partial(parse_sglang_reply, response_ids=response, topk=topk, vocab_size=vocab_size)
    return await connection.request("/generate", payload, parse)


async def _describe_server(connection: TeacherConnection) -> tuple[Literal["vllm", "sglang"], list[dict[str, Any]]]:
    cards = await connection.request("/v1/models", None, _model_cards)
    if cards[0].get("owned_by") == "vllm":
        return "vllm", cards
    # Only SGLang has this endpoint, and only there does it reveal the weights behind --served-model-name.
    try:
        details = await connection.request("/get_model_info", None, lambda body: body)
    except RequestRefused:
        details = None
    is_sglang = isinstance(details, dict) and "model_path" in details
    if not is_sglang and cards[0].get("owned_by") != "sglang":
        return "vllm", cards
    # The other cards are LoRA adapters, which /generate would not apply.
    return "sglang", [{**cards[0], "root": details["model_path"]} if is_sglang else cards[0]]


def _model_cards(body: Any) -> list[dict[str, Any]]:
    cards = body.get("data") if isinstance(body, dict) else None
    if not (isinstance(cards, list) and cards and all(isinstance(card, dict) and "id" in card for card in cards)):
        raise TeacherError("/v1/models lists no model. The url must be that of a vLLM or SGLang server")
    return cards


def _find_model(cards: list[dict[str, Any]], model_path: str, url: str) -> dict[str, Any]:
    # The same weights have different paths on different machines, so the comparison loosens step by step.
    for simplify in (str, _hub_name, lambda path: _hub_name(path).rsplit("/", 1)[-1]):
        for field in ("id", "root"):
            for card in cards:
                if card.get(field) and simplify(str(card[field])) == simplify(model_path):
                    return _with_context_of_parent(card, cards)
    served = ", ".join(str(card["id"]) for card in cards)
    raise TeacherError(
        f"The teacher's model_path is {model_path}, but the server at {url} serves {served}. Correct model_path or "
        f"url; or, if these are the same weights, start the server with --served-model-name {model_path}."
    )


def _hub_name(path: str) -> str:
    """`org/name` for a folder inside the hub cache's `models--org--name`; any other path without its final slash."""
    for part in path.split("/"):
        if part.startswith("models--"):
            return part.removeprefix("models--").replace("--", "/", 1)
    return path.rstrip("/")


def _with_context_of_parent(card: dict[str, Any], cards: list[dict[str, Any]]) -> dict[str, Any]:
    """The card of a LoRA adapter gives no context length."""
    parent = next((other for other in cards if other["id"] == card.get("parent")), card)
    return {**card, "max_model_len": card.get("max_model_len") or parent.get("max_model_len")}


def _check_context(info: ServerInfo, served_length: Any, context_length: int, url: str) -> None:
    needed = context_length + _RESERVED_TOKENS[info.kind]
    if isinstance(served_length, int) and served_length < needed:
        raise TeacherError(
            f"Prompt and response may be {context_length} tokens together, but the teacher at {url} can score only "
            f"{served_length - _RESERVED_TOKENS[info.kind]}. Start it with {_CONTEXT_FLAG[info.kind]} {needed}, "
            "or lower data.max_prompt_length or data.max_response_length."
        )


async def _check_scoring(connection: TeacherConnection, info: ServerInfo, topk: int) -> None:
    try:
        await _score(connection, info, PROBE_IDS[:1], PROBE_IDS[1:], topk=topk, vocab_size=max(PROBE_IDS) + 2)
    except RequestRefused as refusal:
        if "logprobs" not in str(refusal):
            raise
        flag = f"start the server with --max-logprobs {topk}, or " if info.kind == "vllm" else ""
        raise TeacherError(
            f"{refusal}. To go on, {flag}lower distillation.distillation_loss.topk, which is {topk}."
        ) from None
