"""`eval`'s fit and pass@k from whole logits in float64, and by listing every pair and every subset."""

from collections import defaultdict
from itertools import combinations, permutations
from statistics import fmean

import torch

from tests.support.reference import at, divergence, response_logits, symbol_probs


def pass_at_k(scores, k):
    return fmean(1 in picked for picked in combinations(scores, k))


def auroc(answers):
    """Of (reward, figure) pairs. None if all rewards are equal."""
    wins = [
        (one[1] > other[1]) + (one[1] == other[1]) / 2 for one, other in permutations(answers, 2) if one[0] > other[0]
    ]
    return fmean(wins) if wins else None


@torch.no_grad()
def by_token(student, teacher, episode, topk=8, temperature=1.0, merged=()):
    shared = min(model.config.get_text_config().vocab_size for model in (student, teacher))
    q, p = (
        symbol_probs(response_logits(model, prompt, episode.response), temperature, merged, shared)
        for model, prompt in ((student, episode.prompt), (teacher, episode.teacher_prompt or episode.prompt))
    )
    ours, theirs = q.topk(topk).indices, p.topk(topk).indices
    symbols = [merged[0] if token in merged else token for token in episode.response]
    values = {
        "topk_reverse_kl": divergence(q, p, topk=topk),
        "overlap_ratio": (ours[:, :, None] == theirs[:, None]).sum((1, 2)).double() / topk,
        "student_mass": q.gather(1, theirs).sum(1),
        "teacher_mass": p.gather(1, theirs).sum(1),
        "sampled_reverse_kl": at(q / p, symbols).log(),
    }
    live = torch.tensor(episode.mask or [1] * len(episode.response)).bool()
    return {name: each[live] for name, each in values.items()}


def fit(student, teacher, episodes, rewards=None, **options):
    """With `rewards`, also the AUROC: within each prompt if they repeat, and otherwise across them."""
    answers = [by_token(student, teacher, episode, **options) for episode in episodes]
    found = {name: torch.cat([each[name] for each in answers]).mean().item() for name in answers[0]}
    if rewards is None:
        return found
    prompts = defaultdict(list)
    for episode, reward, answer in zip(episodes, rewards, answers, strict=True):
        prompts[tuple(episode.prompt)].append((reward, -answer["sampled_reverse_kl"].mean().item()))
    if len(prompts) == len(episodes):
        return found | {"auroc_across_prompts": auroc([answer for (answer,) in prompts.values()])}
    return found | {"auroc": fmean(share for share in map(auroc, prompts.values()) if share is not None)}
