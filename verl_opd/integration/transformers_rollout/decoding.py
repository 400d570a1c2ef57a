"""Batched decoding with a KV cache, and prompt scoring, on a transformers model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from verl_opd.config.memory.serving import SCORED_AT_ONCE
from verl_opd.integration.rollout.pool_replies import CHOSEN_LOG_PROBS, SAMPLED_LOG_PROBS
from verl_opd.integration.transformers_rollout.sampling import Sampling

_TRIAL = ((7, 2), (3, 3))  # tokens of a prompt and of its answer
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 0.2  # of a log-prob


@dataclass(eq=False)
class Request:
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: frozenset[int]
    sampling: Sampling
    generator: torch.Generator
    prompt_topk: int | None = None
    chosen_ids: list[list[int]] | None = None  # to score at each of the prompt's last tokens; −1 is an unused place
    # The processor's tensors for the prompt's images, and the prompt's [3, length] rotary positions.
    image_inputs: dict[str, Tensor] = field(default_factory=dict)
    image_positions: Tensor | None = None

    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    prompt_scores: dict[str, Any] = field(default_factory=dict)

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_topk is not None or self.chosen_ids is not None

    @property
    def finished(self) -> bool:
        return bool(self.token_ids) and (len(self.token_ids) >= self.max_tokens or self.token_ids[-1] in self.stop_ids)


def _extend(requests: Sequence[Request], logits: Tensor) -> None:
    """By one token each. Rows that are sampled alike are drawn together."""
    groups: dict[Sampling, list[int]] = {}
    for row, request in enumerate(requests):
        groups.setdefault(request.sampling, []).append(row)
    for sampling, rows in groups.items():
        group = [requests[row] for row in rows]
        contexts = (request.prompt_ids + request.token_ids for request in group)
        drawn = sampling.draw(logits[rows] if len(groups) > 1 else logits, contexts, [each.generator for each in group])
        for request, (token, log_prob) in zip(group, drawn, strict=True):
            request.token_ids.append(token)
            request.log_probs.append(log_prob)


@torch.inference_mode()
def decode(
    model: Any, requests: Sequence[Request], on_finish: Callable[[Request], object], should_abort: Callable[[], bool]
) -> None:
    """Extends every request until it finishes, or until `should_abort`. Finished rows leave the batch."""
    device = model.device
    inputs = {name: tensor.to(device) for name, tensor in _prefill_inputs(requests).items()}
    mask, positions = inputs["attention_mask"], inputs["position_ids"]
    scores_prompts = any(request.scores_prompt for request in requests)
    output = model(**inputs, use_cache=True, logits_to_keep=0 if scores_prompts else 1)
    for request, logits in zip(requests, output.logits, strict=True):
        if request.scores_prompt:
            request.prompt_scores = _score_prompt(logits[-len(request.prompt_ids) :], request)
    # Image tokens share positions, so the text goes on from the largest one and not from the length.
    next_position = positions.reshape(-1, *mask.shape).amax(dim=(0, 2)) + 1

    while True:
        _extend(requests, output.logits[:, -1])
        for request in requests:
            if request.finished:
                on_finish(request)
        running = [row for row, request in enumerate(requests) if not request.finished]
        if not running or should_abort():
            return
        cache = output.past_key_values
        if len(running) < len(requests):
            kept = torch.tensor(running, device=device)
            cache.reorder_cache(kept)
            requests, mask, next_position = [requests[row] for row in running], mask[kept], next_position[kept]
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        output = model(
            input_ids=torch.tensor([request.token_ids[-1:] for request in requests], device=device),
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
            logits = model(input_ids=torch.tensor([context], device=model.device), use_cache=False).logits[0]
            if request.scores_prompt and not request.token_ids:
                request.prompt_scores = _score_prompt(logits, request)
            _extend([request], logits[-1:])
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

    def agree(expected: Tensor, tolerance: float) -> bool:
        with suppress(Exception):
            return bool((log_probs(decode) - expected).abs().max() < tolerance)
        return False

    if hasattr(model.config, "vision_config"):
        return True  # images need `decode`
    with suppress(Exception), _in_fp32(model):  # rounding would hide all but a gross error
        return agree(log_probs(decode_without_cache), _TOLERANCE)
    return agree(log_probs(decode_without_cache), _TOLERANCE_IN_16_BITS)  # some GPU kernels take no fp32


class _Widened(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


@contextmanager
def _in_fp32(model: Any) -> Iterator[None]:
    """Each weight is widened only while it is read, so the model never takes twice its memory."""
    narrow = [
        (module, name)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.dtype in (torch.bfloat16, torch.float16)
    ]
    for module, name in narrow:
        parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    try:
        yield
    finally:
        for module, name in narrow:
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)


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
    if request.chosen_ids is not None:
        return {CHOSEN_LOG_PROBS: _at_chosen_ids(logits[-1 - len(request.chosen_ids) : -1], request.chosen_ids)}
    next_ids = torch.tensor([*request.prompt_ids[1:], 0], device=logits.device)[:, None]

    def scored(logits: Tensor, next_ids: Tensor) -> tuple[Tensor, ...]:
        log_probs = logits.float().log_softmax(dim=-1)
        at_next = log_probs.gather(1, next_ids)
        return at_next, *(log_probs.topk(request.prompt_topk) if request.prompt_topk else (at_next, next_ids))

    pieces = map(scored, logits.split(SCORED_AT_ONCE), next_ids.split(SCORED_AT_ONCE))
    at_next, top_log_probs, top_ids = map(torch.cat, zip(*pieces, strict=True))
    return {
        "prompt_ids": top_ids.tolist(),
        "prompt_logprobs": top_log_probs.tolist(),
        SAMPLED_LOG_PROBS: at_next[:, 0].tolist(),
    }


def _at_chosen_ids(logits: Tensor, chosen: list[list[int]]) -> Any:
    ids = torch.tensor(chosen, device=logits.device)
    pieces = zip(logits.split(SCORED_AT_ONCE), ids.clamp(min=0).split(SCORED_AT_ONCE), strict=True)
    log_probs = torch.cat([rows.float().log_softmax(dim=-1).gather(1, at) for rows, at in pieces])
    return log_probs.masked_fill(ids < 0, -torch.inf).cpu().numpy()
