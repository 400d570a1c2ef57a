"""The reference of `verl-opd selftest`, and what only the tests recompute: greedy answers and GRPO."""

import torch

from tests.support.tiny_models import prompt_ids
from verl_opd.selftest.reference import *  # noqa: F403
from verl_opd.selftest.reference import Episode, loss_and_gradient_norm, response_logits, symbol_probs


@torch.no_grad()
def greedy(model, prompt, limit, stops):
    response = []
    while len(response) < limit and not (response and response[-1] in stops):
        response.append(int(model(torch.tensor([prompt + response])).logits[0, -1].argmax()))
    return response


def greedy_episodes(model, texts, limit, stops):
    return [Episode(prompt_ids(text), greedy(model, prompt_ids(text), limit, stops)) for text in texts]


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
