"""Several updates on one batch, in a plain loop over plain transformers."""

import torch

from tests.support import reference
from tests.support.runs import ACTOR, LOSS

RATE, EPSILON, CLIP = 2e-3, 1e-3, 0.2
OPTIMIZER = (f"{ACTOR}.optim.lr={RATE}", f"{ACTOR}.optim.weight_decay=0", f"{ACTOR}.optim.clip_grad=1e9")
OPTIMIZER += (f"+{ACTOR}.optim.override_optimizer_config.eps={EPSILON}",)  # or each step would be only a sign
TERM = ("algorithm=opd_pg", f"{ACTOR}.loss_agg_mode=token-mean", f"{ACTOR}.clip_ratio_c=1e9")
TERM += (f"{ACTOR}.clip_ratio_low={CLIP}", f"{ACTOR}.clip_ratio_high={CLIP}")
OBJECTIVES = {
    "direct": (f"{LOSS}.loss_mode=mixed_kl", f"{LOSS}.tail=sampled"),
    "term": TERM,
    "fresh term": (*TERM, "algorithm.teacher_advantage.refresh=true"),
}


def probs(model, row):
    return reference.symbol_probs(reference.response_logits(model, row.prompt, row.response))


def log_probs(model, row):
    return reference.at(probs(model, row), row.response).log()


def _token_losses(objective, q, p, first, tokens):
    now, teacher = (reference.at(each, tokens).log() for each in (q, p))
    ratio = (now - first).exp()
    if objective == "direct":
        return reference.divergence(q, p, "mixed_kl", tail="sampled", tokens=tokens, ratio=ratio)
    advantage = teacher - (now.detach() if objective == "fresh term" else first)
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)


def train(student, teacher, mini_batches, objective):
    """Changes `student`, which has sampled the rows. Gives the drift at each row's last update."""
    optimizer, last = torch.optim.AdamW(student.parameters(), RATE, eps=EPSILON, weight_decay=0), {}
    with torch.no_grad():
        fixed = {id(row): (probs(teacher, row), log_probs(student, row)) for rows in mini_batches for row in rows}
    for rows in mini_batches:
        losses = []
        for row in rows:
            q, live = probs(student, row), torch.tensor(row.mask).bool()
            losses.append(_token_losses(objective, q, *fixed[id(row)], row.response)[live])
            last[id(row)] = (reference.at(q.detach(), row.response).log() - fixed[id(row)][1])[live]
        reference.loss_and_gradient_norm(torch.cat(losses).mean(), student)
        optimizer.step()
    log_ratios = torch.cat(list(last.values()))
    return (log_ratios.exp() - 1 - log_ratios).mean().item()


def worst_error(trained, right, start):
    """Of a tensor, as a share of its change."""
    before = dict(start.named_parameters())
    errors = ((trained[name] - each).norm() / (each - before[name]).norm() for name, each in right.named_parameters())
    return max(errors).item()
