"""The ways to ask a server for the scores of a response, cheapest first."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from verl_opd.services.service import Transient
from verl_opd.teachers import decoding
from verl_opd.teachers.connection import RequestRefused, TeacherConnection
from verl_opd.teachers.reply import TeacherError, TeacherReply

# A reply has about 75 bytes for each log-prob. This leaves room for long tokens, and for a gateway that indents.
_MOST_BYTES_A_LOG_PROB = 256
_TOKENS_PATH = "/inference/v1/generate"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Question:
    model: str
    is_adapter: bool
    prompt: list[int]
    response: list[int]
    topk: int
    vocab_size: int
    chosen: np.ndarray | None = None  # [R, K], the ids to score at each response token in place of the top k
    images: dict[str, Any] = field(default_factory=dict)  # the part of the request that carries them

    @property
    def most_bytes(self) -> int:
        return _MOST_BYTES_A_LOG_PROB * (len(self.prompt) + len(self.response)) * (self.topk + 2)


@dataclass(frozen=True)
class Route(Generic[Result]):
    path: str
    description: str  # for the plan
    payload: Callable[[Question], dict[str, Any]]
    decode: Callable[[Question, decoding.Body], Result]
    # Servers ignore options that they do not know, so only a reply shows whether they have this route.
    was_taken: Callable[[decoding.Body], bool] = lambda body: True

    async def fetch(self, connection: TeacherConnection, question: Question) -> decoding.Body:
        """This and `read` raise Transient where another attempt might succeed."""
        try:
            return await connection.send(self.path, self.payload(question) | question.images, question.most_bytes)
        except RequestRefused as refusal:
            if refusal.status != 404:  # as a gateway answers while it has no server behind it
                raise
            raise Transient(f"it {refusal.cause_text}") from None

    def read(self, question: Question, body: decoding.Body) -> Result:
        try:
            return self.decode(question, body)
        except TeacherError as error:
            raise Transient(str(error)) from None


def _completion(question: Question) -> dict[str, Any]:
    ids = question.prompt + question.response
    return {"model": question.model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": question.topk}


def _tokens(question: Question, **more: Any) -> dict[str, Any]:
    options = {"max_tokens": 1, "prompt_logprobs": question.topk, "detokenize": False, **more}
    return {"model": question.model, "token_ids": question.prompt + question.response, "sampling_params": options}


def _response_tokens(question: Question) -> dict[str, Any]:
    return _tokens(question, prompt_logprob_start=len(question.prompt) - 1)


def chosen_ids_options(prompt: list[int], chosen: np.ndarray) -> dict[str, Any]:
    """vLLM's sampling options. Its first row scores the token after `prompt_logprob_start`."""
    return {"prompt_logprob_token_ids": chosen.tolist(), "prompt_logprob_start": len(prompt) - 1}


def _chosen_ids(question: Question) -> dict[str, Any]:
    assert question.chosen is not None
    return _tokens(question, prompt_logprobs=None, **chosen_ids_options(question.prompt, question.chosen))


def _from_vllm_chosen(question: Question, body: decoding.Body) -> np.ndarray:
    assert question.chosen is not None
    return decoding.decode_vllm_chosen(body, question.chosen)


def _nested(question: Question) -> dict[str, Any]:
    return {
        "input_ids": question.prompt + question.response,
        "sampling_params": {"max_new_tokens": 0},
        "return_logprob": True,
        # The first token that SGLang reports never has a score.
        "logprob_start_len": len(question.prompt) - 1,
        "top_logprobs_num": max(question.topk, 1),
        **({"lora_path": question.model} if question.is_adapter else {}),
    }


def _flat(question: Question) -> dict[str, Any]:
    return _nested(question) | {"return_flat_raw_top_logprobs": True, "return_flat_raw_top_logprobs_b64": True}


def _from_vllm(question: Question, body: decoding.Body) -> TeacherReply:
    return decoding.decode_vllm(body, len(question.prompt), question.response, question.topk)


def _from_sglang(question: Question, body: decoding.Body) -> TeacherReply:
    return decoding.decode_sglang(body, question.response, question.topk, question.vocab_size)


CHOSEN_IDS = Route(_TOKENS_PATH, _TOKENS_PATH, _chosen_ids, _from_vllm_chosen)
# Every server of a kind has the last route of that kind.
ROUTES: dict[str, dict[str, Route[TeacherReply]]] = {
    "vllm": {
        "response_tokens": Route(
            _TOKENS_PATH,
            f"{_TOKENS_PATH}, without the prompt's scores",
            _response_tokens,
            _from_vllm,
            decoding.vllm_skipped_the_prompt,
        ),
        "tokens": Route(_TOKENS_PATH, _TOKENS_PATH, _tokens, _from_vllm),
        "completions": Route("/v1/completions", "/v1/completions", _completion, _from_vllm),
    },
    "sglang": {
        "flat": Route("/generate", "/generate, as flat arrays", _flat, _from_sglang, decoding.sglang_sent_arrays),
        "nested": Route("/generate", "/generate", _nested, _from_sglang),
    },
}
