"""The distillation loss in plain transformers and torch, in float64. It shares no code with the trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Episode:
    prompt: list[int]
    response: list[int]
    mask: list[int] | None = None
    teacher_prompt: list[int] | None = None
    teacher_response: list[int] | None = None
    top_ids: list[list[int]] | None = None  # of the teacher at each token, where rounding may have settled near ties


def response_logits(model: Any, prompt: list[int], response: list[int]) -> Tensor:
    logits: Tensor = model(torch.tensor([prompt + response])).logits
    return logits[0, len(prompt) - 1 : -1]


def symbol_probs(
    logits: Tensor, temperature: float = 1.0, merged: Sequence[int] = (), vocab_size: int | None = None
) -> Tensor:
    """The first of the merged ids takes the mass of all, and the others are left with (almost) none."""
    probs = (logits.double()[..., :vocab_size] / temperature).softmax(-1)
    if len(merged) > 1:
        columns = list(probs.unbind(-1))
        columns[merged[0]] = probs[..., list(merged)].sum(-1)
        for other in merged[1:]:
            columns[other] = torch.full_like(columns[other], 1e-300)
        probs = torch.stack(columns, -1)
    return probs


def at(values: Tensor, tokens: Sequence[int] | Tensor) -> Tensor:
    return values.gather(-1, torch.as_tensor(tokens)[..., None])[..., 0]


def kl(first: Tensor, second: Tensor) -> Tensor:
    return (first * (first / second).log()).sum(-1)


def divergence(
    q: Tensor,
    p: Tensor,
    kind: str = "reverse_kl",
    *,
    support: str = "teacher_topk",
    topk: int = 8,
    tail: str = "bucket",
    weight: float = 0.5,
    top: Tensor | None = None,
    **draws: Any,
) -> Tensor:
    """The sampled tail needs the `draws` of `inside_the_tail`."""
    if tail == "sampled" and support != "full":
        share = {"reverse_kl": 1, "mixed_kl": weight}[kind]
        bucket = divergence(q, p, kind, support=support, topk=topk, weight=weight, top=top)
        return bucket + share * inside_the_tail(q, p, support=support, topk=topk, top=top, **draws)
    if support != "full":
        top = _top(q, p, support, topk) if top is None else top
        outside = torch.ones_like(q).scatter(-1, top, 0)
        if tail == "bucket":
            q, p = (torch.cat([x.gather(-1, top), (x * outside).sum(-1, keepdim=True) + 1e-300], -1) for x in (q, p))
        else:
            q, p = (x.gather(-1, top) / x.gather(-1, top).sum(-1, keepdim=True) for x in (q, p))
    if kind == "jsd" and 0 < weight < 1:
        mixture = weight * p + (1 - weight) * q
        return weight * kl(p, mixture) + (1 - weight) * kl(q, mixture)
    weight = {"reverse_kl": 1, "forward_kl": 0}.get(kind, weight)
    return weight * kl(q, p) + (1 - weight) * kl(p, q)


def _top(q: Tensor, p: Tensor, support: str, topk: int) -> Tensor:
    return (p if support == "teacher_topk" else q).topk(topk).indices


def inside_the_tail(
    q: Tensor,
    p: Tensor,
    tokens: Sequence[int] | Tensor,
    ratio: Tensor | None = None,
    support: str = "teacher_topk",
    topk: int = 8,
    top: Tensor | None = None,
) -> Tensor:
    """One draw's estimate of the reverse KL that a bucket hides. `ratio` is q over the sampler, if they differ."""
    outside = torch.ones_like(q).scatter(-1, _top(q, p, support, topk) if top is None else top, 0)
    q_y, p_y, is_outside = (at(x, tokens) for x in (q, p, outside))
    within_q, within_p = q_y / (q * outside).sum(-1), p_y / (p * outside).sum(-1)
    return is_outside * (q_y / q_y.detach() if ratio is None else ratio) * (within_q / within_p).log().detach()


def token_losses(
    student: Any,
    teachers: Any,
    episodes: Sequence[Episode],
    *,
    temperature: float = 1.0,
    merged: Sequence[int] = (),
    **options: Any,
) -> Tensor:
    """At the live tokens. `teachers` is one model, or a list with one for each episode."""
    teachers = teachers if isinstance(teachers, list) else [teachers] * len(episodes)
    shared = min(model.config.vocab_size for model in (student, *teachers))
    per_token = []
    for episode, teacher in zip(episodes, teachers, strict=True):
        with torch.no_grad():
            theirs = response_logits(teacher, episode.teacher_prompt or episode.prompt, episode.response)
        ours = response_logits(student, episode.prompt, episode.response)
        q, p = (symbol_probs(x, temperature, merged, shared) for x in (ours, theirs))
        draws: dict[str, Any] = {}
        if options.get("tail") == "sampled":
            compared, policy = (at(symbol_probs(ours, temperature, (), n), episode.response) for n in (shared, None))
            symbols = [merged[0] if token in merged else token for token in episode.response]
            draws = {"tokens": symbols, "ratio": compared / policy.detach()}
        top = torch.tensor(episode.top_ids) if episode.top_ids else None
        values = divergence(q, p, top=top, **options, **draws)
        per_token.append(values[torch.tensor(episode.mask or [1] * len(values)).bool()])
    return torch.cat(per_token)


def distillation_step(student: Any, teachers: Any, episodes: Sequence[Episode], **options: Any) -> tuple[float, float]:
    """The token-mean loss and the gradient's norm. The gradient is left in the student."""
    return loss_and_gradient_norm(token_losses(student, teachers, episodes, **options).mean(), student)


def loss_and_gradient_norm(loss: Tensor, model: Any) -> tuple[float, float]:
    model.zero_grad()
    loss.backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return loss.item(), torch.cat(gradients).norm().item()
