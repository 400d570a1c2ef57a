"""Batched decoding with a KV cache, and prompt scoring, on a transformers model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from verl_opd.integration.rollout.pool_replies import SAMPLED_LOG_PROBS
from verl_opd.integration.transformers_rollout.sampling import Sampling

_TRIAL = ((7, 2), (3, 3))  # tokens of a prompt and of its answer


@dataclass(eq=False)
class Request:
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: frozenset[int]
    sampling: Sampling
    generator: torch.Generator
    prompt_topk: int | None = None
    # The processor's tensors for the prompt's images, and the prompt's [3, length] rotary positions.
    image_inputs: dict[str, Tensor] = field(default_factory=dict)
    image_positions: Tensor | None = None

    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    prompt_scores: dict[str, Any] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return bool(self.token_ids) and (len(self.token_ids) >= self.max_tokens or self.token_ids[-1] in self.stop_ids)

    def extend(self, logits: Tensor) -> None:
        token, log_prob = self.sampling.draw(logits, self.prompt_ids + self.token_ids, self.generator)
        self.token_ids.append(token)
        self.log_probs.append(log_prob)


@torch.inference_mode()
def decode(
    model: Any, requests: Sequence[Request], on_finish: Callable[[Request], object], should_abort: Callable[[], bool]
) -> None:
    """Extends every request until it finishes, or until `should_abort`. Finished rows leave the batch."""
    inputs = _prefill_inputs(requests)
    mask, positions = inputs["attention_mask"], inputs["position_ids"]
    scores_prompts = any(request.prompt_topk is not None for request in requests)
    output = model(**inputs, use_cache=True, logits_to_keep=0 if scores_prompts else 1)
    for request, logits in zip(requests, output.logits, strict=True):
        if request.prompt_topk is not None:
            request.prompt_scores = _score_prompt(logits[-len(request.prompt_ids) :], request)
    # Image tokens share positions, so the text goes on from the largest one and not from the length.
    next_position = positions.reshape(-1, *mask.shape).amax(dim=(0, 2)) + 1

    while True:
        for request, logits in zip(requests, output.logits[:, -1], strict=True):
            request.extend(logits)
            if request.finished:
                on_finish(request)
        running = torch.tensor([row for row, request in enumerate(requests) if not request.finished])
        if len(running) == 0 or should_abort():
            return
        cache = output.past_key_values
        if len(running) < len(requests):
            cache.reorder_cache(running)
            requests, mask, next_position = [requests[row] for row in running], mask[running], next_position[running]
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        output = model(
            input_ids=torch.tensor([request.token_ids[-1:] for request in requests]),
            attention_mask=mask,
            position_ids=next_position[:, None].expand(*positions.shape[:-2], -1, 1),
            past_key_values=cache,
            use_cache=True,
        )
        next_position = next_position + 1


@torch.inference_mode()
def decode_without_cache(
    model: Any, requests: Sequence[Request], on_finish: Callable[[Request], object], should_abort: Callable[[], bool]
) -> None:
    """The same for any causal model, slowly: each token takes a pass over its whole text, alone."""
    for request in requests:
        while not request.finished:
            context = request.prompt_ids + request.token_ids
            logits = model(input_ids=torch.tensor([context]), use_cache=False).logits[0]
            if request.prompt_topk is not None and not request.token_ids:
                request.prompt_scores = _score_prompt(logits, request)
            request.extend(logits[-1])
            if should_abort() and not request.finished:
                return
        on_finish(request)


def decodes_exactly(model: Any) -> bool:
    """Whether its cache holds all its state, and padding on the left leaves no trace."""

    def log_probs(decoder: Callable[..., None]) -> Tensor:
        ids = [token % model.config.get_text_config().vocab_size for token in range(5, 12)]
        greedy, generator = Sampling(temperature=0), torch.Generator()
        requests = [Request(ids[:length], tokens, frozenset(), greedy, generator) for length, tokens in _TRIAL]
        decoder(model, requests, lambda request: None, lambda: False)
        return torch.tensor([log_prob for request in requests for log_prob in request.log_probs])

    if model.dtype != torch.float32 or hasattr(model.config, "vision_config"):
        return True  # rounding would hide the answer, and images need `decode`
    expected = log_probs(decode_without_cache)
    with suppress(Exception):
        return bool((log_probs(decode) - expected).abs().max() < 1e-3)
    return False


def _left_padded(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_side="left")


def _prefill_inputs(requests: Sequence[Request]) -> dict[str, Tensor]:
    prompts = [torch.tensor(request.prompt_ids) for request in requests]
    positions = [torch.arange(len(prompt)) for prompt in prompts]
    inputs = {
        "input_ids": _left_padded(prompts),
        "attention_mask": _left_padded([torch.ones_like(prompt) for prompt in prompts]),
        "position_ids": _left_padded(positions),
    }
    with_images = [request for request in requests if request.image_inputs]
    if with_images:
        rotary = [
            (text.expand(3, -1) if request.image_positions is None else request.image_positions).T
            for request, text in zip(requests, positions, strict=True)
        ]
        inputs["position_ids"] = _left_padded(rotary).permute(2, 0, 1)
        for name in with_images[0].image_inputs:
            inputs[name] = torch.cat([request.image_inputs[name] for request in with_images])
    return inputs


def _score_prompt(logits: Tensor, request: Request) -> dict[str, Any]:
    """In verl's form: row i scores token i + 1, untempered, and the last row is a dummy."""
    log_probs = logits.float().log_softmax(dim=-1)
    next_ids = torch.tensor([*request.prompt_ids[1:], 0])[:, None]
    at_next = log_probs.gather(1, next_ids)
    top_log_probs, top_ids = log_probs.topk(request.prompt_topk) if request.prompt_topk else (at_next, next_ids)
    return {
        "prompt_ids": top_ids.tolist(),
        "prompt_logprobs": top_log_probs.tolist(),
        SAMPLED_LOG_PROBS: at_next[:, 0].tolist(),
    }
