"""Objectives of groups, of the whole batch and of several teachers, in loops over answers and in float64.

Each takes the batch's `View`s, and gives each one's loss at its live tokens.
"""

import math
import re
from pathlib import Path
from statistics import fmean, median_low

import torch

from tests.support import reference

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "your-own-objective.md"


def published_files():
    """By name, the files of the manual's published methods."""
    section = PAGE.read_text().partition("## Published methods")[2].partition("\n## ")[0]
    return dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", section, re.DOTALL))


class View:
    """One answer under the student and each of its teachers."""

    def __init__(self, answer, student, teachers):
        episode, self.answer = answer.episode, answer
        live = torch.tensor(episode.mask or [1] * len(episode.response)).bool()

        def probs(model):
            return reference.symbol_probs(reference.response_logits(model, episode.prompt, episode.response))[live]

        self.tokens, self.q = torch.tensor(episode.response)[live], probs(student)
        self.p = {name: probs(model).detach() for name, model in teachers.items()}
        self.log_q, self.entropy = reference.at(self.q, self.tokens).log(), entropy_of(self.q.detach())
        self.log_p = {name: reference.at(p, self.tokens).log() for name, p in self.p.items()}

    def gap(self, teacher="a"):
        return self.log_p[teacher] - self.log_q.detach()

    def divergence(self, teacher="a", kind="reverse_kl", **options):
        draws = {"tokens": self.tokens} if options.get("tail") == "sampled" else {}
        return reference.divergence(self.q, self.p[teacher], kind, **options, **draws)

    def policy_loss(self, advantage):
        return -advantage * (self.log_q - self.log_q.detach()).exp()


def views_of(answers, student, teachers):
    return [View(each, student, teachers) for each in answers if any(each.episode.mask or [1])]


def entropy_of(probs):
    return -(probs * probs.log()).sum(-1)


def group_of(view, views):
    return [other for other in views if other.answer.uid == view.answer.uid]


def pass_rate(view, views):
    return fmean(other.answer.reward for other in group_of(view, views))


def token_mean(parts):
    return torch.cat(list(parts)).mean()


def weights_by_the_batch(views, shares, step, state):
    """Of `own_objectives.by_the_batch`, with what it logs. `shares` are the teachers' weights."""
    state["usual"] = (state.get("usual", 1.0) + token_mean(view.entropy for view in views).item()) / 2
    state["steps"] = state.get("steps", 0) + step
    means = [sum(share * view.log_p[name] for name, share in shares.items()) / sum(shares.values()) for view in views]
    weights, of_rows = [], []
    for view, log_p in zip(views, means, strict=True):
        answer = view.answer
        factor = answer.difficulty + answer.reward - pass_rate(view, views) + answer.truncated + state["steps"] / 4
        weights.append(factor * view.entropy / state["usual"] * log_p / token_mean(means))
        of_rows.append(torch.full_like(log_p, factor))
    return weights, {"objective/usual": state["usual"], "objective/max_of_rows": token_mean(of_rows).item()}


def summed(view, shares, **options):
    return sum(share * view.divergence(name, **options) for name, share in shares.items())


def by_the_batch(views, shares, step, **options):
    weights, _ = weights_by_the_batch(views, shares, step, {})
    return [weight * summed(view, shares, **options) for weight, view in zip(weights, views, strict=True)]


def above_the_median(views, shares):
    values = [summed(view, shares) for view in views]
    middle = median_low(torch.cat(values).tolist())
    return [each * (each > middle) for each in values]


def paced(views, progress):
    weights = [pass_rate(view, views) * (1 - pass_rate(view, views)) for view in views]
    return [weight / fmean(weights) * view.divergence() for weight, view in zip(weights, views, strict=True)]


def wrong_only(views, progress):
    return [view.divergence() * (view.answer.reward == 0) for view in views]


def scope(views, progress):
    def strength(view):
        """The student's perplexity of a right answer, or the inverse of the teacher's of a wrong one."""
        return math.exp(-view.log_q.mean().item() if view.answer.reward else view.log_p["a"].mean().item())

    losses = []
    for view in views:
        alike = [other for other in group_of(view, views) if other.answer.reward == view.answer.reward]
        losses.append(strength(view) / sum(map(strength, alike)) * view.policy_loss(view.answer.reward or view.gap()))
    return losses


def reopold(views, progress):
    floor, entropies = math.log(0.3 / 0.7), sorted(torch.cat([view.entropy for view in views]).tolist())
    highest = entropies[-math.ceil(len(entropies) / 5) :]
    kept = [view.gap() >= floor if progress < 1 / 3 else view.entropy >= highest[0] for view in views]
    scale = len(entropies) / torch.cat(kept).sum().item()
    return [
        scale * keeps * view.policy_loss(view.gap().clamp(min=floor)) for view, keeps in zip(views, kept, strict=True)
    ]


def veto(views, progress):
    products = [view.p["a"] * view.q.detach() ** (0.8 * (1 - progress)) for view in views]
    return [reference.kl(each / each.sum(-1, keepdim=True), view.q) for each, view in zip(products, views, strict=True)]


def g_opd(views, progress):
    """The student's reverse KL to p^λ · base^(1 − λ), by its policy gradient."""
    return [view.policy_loss(1.25 * view.gap("a") - 0.25 * view.gap("base")) for view in views]
