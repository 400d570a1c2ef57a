"""The objectives in plain transformers and torch, in float64. It shares no code with the package."""

from dataclasses import dataclass

import torch

from tests.support.tiny_models import prompt_ids


@dataclass
class Episode:
    prompt: list[int]
    response: list[int]
    mask: list[int] | None = None
    teacher_prompt: list[int] | None = None
    teacher_response: list[int] | None = None


@torch.no_grad()
def greedy(model, prompt, limit, stops):
    response = []
    while len(response) < limit and not (response and response[-1] in stops):
        response.append(int(model(torch.tensor([prompt + response])).logits[0, -1].argmax()))
    return response


def greedy_episodes(model, texts, limit, stops):
    return [Episode(prompt_ids(text), greedy(model, prompt_ids(text), limit, stops)) for text in texts]


def response_logits(model, prompt, response):
    return model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]


def symbol_probs(logits, temperature=1.0, merged=(), vocab_size=None):
    """The first of the merged ids takes the mass of all, and the others are left with (almost) none."""
    probs = (logits.double()[..., :vocab_size] / temperature).softmax(-1)
    if len(merged) > 1:
        columns = list(probs.unbind(-1))
        columns[merged[0]] = probs[..., list(merged)].sum(-1)
        for other in merged[1:]:
            columns[other] = torch.full_like(columns[other], 1e-300)
        probs = torch.stack(columns, -1)
    return probs


def at(values, tokens):
    return values.gather(-1, torch.as_tensor(tokens)[..., None])[..., 0]


def kl(first, second):
    return (first * (first / second).log()).sum(-1)


def divergence(q, p, kind="reverse_kl", *, support="teacher_topk", topk=8, tail="bucket", weight=0.5, **draws):
    """The sampled tail needs the `draws` of `inside_the_tail`."""
    if tail == "sampled" and support != "full":
        share = {"reverse_kl": 1, "mixed_kl": weight}[kind]
        bucket = divergence(q, p, kind, support=support, topk=topk, weight=weight)
        return bucket + share * inside_the_tail(q, p, support=support, topk=topk, **draws)
    if support != "full":
        top = (p if support == "teacher_topk" else q).topk(topk).indices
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


def inside_the_tail(q, p, tokens, ratio=None, support="teacher_topk", topk=8):
    """One draw's estimate of the reverse KL that a bucket hides. `ratio` is q over the sampler, if they differ."""
    outside = torch.ones_like(q).scatter(-1, (p if support == "teacher_topk" else q).topk(topk).indices, 0)
    q_y, p_y, is_outside = (at(x, tokens) for x in (q, p, outside))
    within_q, within_p = q_y / (q * outside).sum(-1), p_y / (p * outside).sum(-1)
    return is_outside * (q_y / q_y.detach() if ratio is None else ratio) * (within_q / within_p).log().detach()


def distillation_step(student, teachers, episodes, **options):
    """The token-mean loss and the gradient's norm."""
    return loss_and_gradient_norm(token_losses(student, teachers, episodes, **options).mean(), student)


def token_losses(student, teachers, episodes, *, temperature=1.0, merged=(), **options):
    """At the live tokens. `teachers` is one model, or one for each episode."""
    teachers = teachers if isinstance(teachers, list) else [teachers] * len(episodes)
    shared = min(model.config.vocab_size for model in (student, *teachers))
    per_token = []
    for episode, teacher in zip(episodes, teachers, strict=True):
        with torch.no_grad():
            theirs = response_logits(teacher, episode.teacher_prompt or episode.prompt, episode.response)
        ours = response_logits(student, episode.prompt, episode.response)
        q, p = (symbol_probs(x, temperature, merged, shared) for x in (ours, theirs))
        draws = {}
        if options.get("tail") == "sampled":
            compared, policy = (at(symbol_probs(ours, temperature, (), n), episode.response) for n in (shared, None))
            symbols = [merged[0] if token in merged else token for token in episode.response]
            draws = {"tokens": symbols, "ratio": compared / policy.detach()}
        values = divergence(q, p, **options, **draws)
        per_token.append(values[torch.tensor(episode.mask or [1] * len(values)).bool()])
    return torch.cat(per_token)


def advantage_step(student, teacher, episodes, rewards):
    """GRPO plus the teacher term, on policy: the token-mean loss and the gradient's norm."""
    per_token = []
    for episode, reward in zip(episodes, rewards, strict=True):
        group = torch.tensor(
            [its for other, its in zip(episodes, rewards, strict=True) if other.prompt == episode.prompt]
        )
        log_q, log_p = (
            symbol_probs(response_logits(model, episode.prompt, episode.response)).log()[
                range(len(episode.response)), episode.response
            ]
            for model in (student, teacher)
        )
        advantage = (reward - group.mean()) / (group.std() + 1e-6) + (log_p - log_q).detach()
        per_token.append((-advantage * (log_q - log_q.detach()).exp())[torch.tensor(episode.mask).bool()])
    return loss_and_gradient_norm(torch.cat(per_token).mean(), student)


def loss_and_gradient_norm(loss, model):
    model.zero_grad()
    loss.backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return loss.item(), torch.cat(gradients).norm().item()
