"""The four functions of own_objectives.py as a user selects them, and their loss recomputed one token at a time."""

import torch

from tests.support import reference
from tests.support.runs import LOSS, SUPPORT

FILE = SUPPORT / "own_objectives.py"


def four_slots(file=FILE):
    return (
        "algorithm=opd_grpo",
        f"{LOSS}.loss_mode={file}:chernoff",
        f"+{LOSS}.options.power=0.3",
        f"{LOSS}.distillation_loss_coef=4",
        f"algorithm.token_advantage.fn={file}:running_gap",
        "+algorithm.token_advantage.options.pull=0.2",
        f"algorithm.token_weight.fn={file}:sure_teacher",
        "+algorithm.token_weight.options.scale=4",
        f"algorithm.token_loss.fn={file}:drift",
        "algorithm.token_loss.coef=0.5",
    )


def answer_terms(logits, response, mask, reward_advantage, *, topk=8, temperature=1.0, merged=(), progress=0.0):
    """Each live token's loss and four results. `logits` are the student's, the teacher's and the reference's."""
    q, p, r = (reference.symbol_probs(each, temperature, merged) for each in logits)
    p, r = p.detach(), r.detach()
    tokens_q, tokens_p = (reference.symbol_probs(each, temperature) for each in logits[:2])
    terms, gaps, drift = [], [], 0
    for t in (t for t, live in enumerate(mask) if live):
        token = int(response[t])
        log_q, log_p, log_r = (side[t, merged[0] if token in merged else token].log() for side in (q, p, r))
        top = p[t].topk(topk).indices
        top_q, top_p = (torch.cat([side[t, top], 1 - side[t, top].sum(0, keepdim=True)]) for side in (q, p))
        divergence = 1 - (top_q**0.3 * top_p**0.7).sum()
        gaps.append(float(log_p - log_q.detach() + 0.2 * log_r))
        advantage = sum(gaps) / len(gaps) + float(log_p - log_q.detach()) + 3 * reward_advantage
        weight = (tokens_p[t].detach() ** tokens_p[t].detach()).prod() ** 0.25 * (1 + token % 2) * (1 - progress)
        drift = drift + log_q - log_p
        entropy = -(tokens_q[t] * tokens_q[t].log()).sum()
        token_loss = drift**2 / 10 + (top_q - top_p) @ torch.arange(topk + 1).double() + entropy * divergence
        ratio = tokens_q[t, token] / tokens_q[t, token].detach()
        loss = weight * (4 * divergence - advantage * ratio + 0.5 * token_loss)
        terms.append(torch.stack([loss, divergence, torch.tensor(advantage), weight, token_loss]))
    return terms


def token_means(terms):
    """The loss, and the metrics of the four functions."""
    loss, *means = torch.stack(terms).mean(dim=0)
    names = (f"distillation/{name}" for name in ("loss", "token_advantage", "token_weight", "token_loss"))
    return loss, {name: mean.item() for name, mean in zip(names, means, strict=True)}


def first_step(student, teacher, episodes, reward_advantages, **options):
    """The loss, the gradient's norm and the metrics. The reference model is still the student."""
    terms = []
    for episode, advantage in zip(episodes, reward_advantages, strict=True):
        ours, theirs = (
            reference.response_logits(each, episode.prompt, episode.response) for each in (student, teacher)
        )
        terms += answer_terms((ours, theirs, ours), episode.response, episode.mask, advantage, **options)
    loss, metrics = token_means(terms)
    return *reference.loss_and_gradient_norm(loss, student), metrics
