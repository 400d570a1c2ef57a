"""Objectives as users type them, each beside what it means, and that meaning written out on dense batches.

Nothing here reads a config, so a setting that the package ignores or misreads changes one side alone.
"""

from dataclasses import dataclass

import torch

from tests.support import reference
from tests.support.batches import LONGEST, TOPK
from tests.support.runs import ACTOR, LOSS


@dataclass(frozen=True)
class Meaning:
    direct: str | None = None
    direct_coef: float = 1.0
    tail: str = "bucket"
    reverse_weight: float = 0.5
    policy_loss: bool = False
    term_coef: float = 0.0
    term_discount: float = 0.0
    term_clip: float = float("inf")
    entropy_coef: float = 0.0
    reference_coef: float = 0.0


_EXTRAS = (f"{ACTOR}.entropy_coeff=0.1", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=0.2")
_EXTRAS_MEAN = {"entropy_coef": 0.1, "reference_coef": 0.2}
_TERM = tuple(f"algorithm.teacher_advantage.{each}" for each in ("coef=0.7", "discount=0.4", "clip=2"))
_TERM_MEANS = {"policy_loss": True, "term_coef": 0.7, "term_discount": 0.4, "term_clip": 2}
_CASES = {
    "reverse_kl": ((), Meaning("reverse_kl", tail="sampled")),
    "reverse_kl with a bucket": ((f"{LOSS}.tail=bucket",), Meaning("reverse_kl")),
    "forward_kl renormalized": (
        (f"{LOSS}.loss_mode=forward_kl", f"{LOSS}.tail=renormalize"),
        Meaning("forward_kl", tail="renormalize"),
    ),
    "mixed_kl with entropy and reference": (
        (f"{LOSS}.loss_mode=mixed_kl", f"{LOSS}.reverse_weight=0.8", *_EXTRAS),
        Meaning("mixed_kl", tail="sampled", reverse_weight=0.8, **_EXTRAS_MEAN),
    ),
    "jsd with rewards": (
        (
            f"{LOSS}.loss_mode=jsd",
            f"{LOSS}.reverse_weight=0.2",
            f"{LOSS}.distillation_loss_coef=0.3",
            "algorithm.adv_estimator=grpo",
        ),
        Meaning("jsd", reverse_weight=0.2, direct_coef=0.3, policy_loss=True),
    ),
    "forward_kl_topk": ((f"{LOSS}.loss_mode=forward_kl_topk",), Meaning("forward_kl_topk")),
    "k1": ((f"{LOSS}.loss_mode=k1", f"{LOSS}.use_policy_gradient=true", f"{LOSS}.loss_max_clamp=2"), Meaning("k1")),
    "k2": ((f"{LOSS}.loss_mode=k2",), Meaning("k2")),
    "k3": ((f"{LOSS}.loss_mode=k3",), Meaning("k3")),
    "opd_pg": (("algorithm=opd_pg", *_TERM), Meaning(**_TERM_MEANS)),
    "opd_grpo": (("algorithm=opd_grpo",), Meaning(policy_loss=True, term_coef=1.0)),
    "opd_grpo with everything": (
        ("algorithm=opd_grpo", f"{LOSS}.loss_mode=reverse_kl", *_TERM, *_EXTRAS),
        Meaning("reverse_kl", tail="sampled", **_TERM_MEANS, **_EXTRAS_MEAN),
    ),
    "dr_grpo": (("algorithm=dr_grpo",), Meaning(policy_loss=True)),
}
OBJECTIVES = {name: overrides for name, (overrides, _) in _CASES.items()}


def aggregate(values, mask, mode):
    sums, counts = (values * mask).sum(1), mask.sum(1)
    rows = (counts > 0).sum()
    return {
        "token-mean": sums.sum() / counts.sum(),
        "token-sum": sums.sum(),
        "seq-mean-token-sum": sums.sum() / rows,
        "seq-mean-token-mean": (sums / counts.clamp(min=1)).sum() / rows,
        "seq-mean-token-sum-norm": sums.sum() / rows / LONGEST,
    }[mode]


def dense_loss(name, batch, fields, aggregation="token-mean"):
    """The loss, and its gradient by the student's logits."""
    meaning, mask = _CASES[name][1], batch.mask
    q, p = batch.student_logits.double().softmax(-1), batch.teacher_logits.detach().double().softmax(-1)
    log_q, log_p = (x.gather(-1, batch.responses[..., None])[..., 0].log() for x in (q, p))
    old = batch.fields["old_log_probs"] if "old_log_probs" in fields else log_q.detach()
    weights = batch.fields["rollout_is_weights"] if "rollout_is_weights" in fields else 1

    def clipped_surrogate(advantages):
        ratio = (log_q - old).exp()
        worst = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
        return weights * torch.where(advantages < 0, torch.minimum(worst, -3 * advantages), worst)

    def divergence():
        options = {"topk": TOPK, "weight": meaning.reverse_weight}
        if meaning.tail != "sampled":
            return reference.divergence(q, p, meaning.direct, tail=meaning.tail, **options)
        bucket = reference.divergence(q, p, meaning.direct, **options)
        whole = reference.divergence(q, p, meaning.direct, tail="sampled", tokens=batch.responses, **options)
        # The weights lead from the sampler to the old policy, and this ratio on to the student.
        return bucket + (whole - bucket) * ((log_q.detach() - old).exp() if "rollout_is_weights" in fields else 1)

    to_reference = batch.fields["ref_log_prob"] - log_q
    per_token = meaning.entropy_coef * (q * q.log()).sum(-1)
    per_token = per_token + meaning.reference_coef * (to_reference.exp() - to_reference - 1)
    if meaning.policy_loss:
        advantages, later = batch.fields["advantages"].double().clone(), torch.zeros(len(mask), dtype=torch.float64)
        for column in reversed(range(LONGEST)):
            here = (log_p - old)[:, column].clamp(-meaning.term_clip, meaning.term_clip)
            later = torch.where(mask[:, column], here + meaning.term_discount * later, later)
            advantages[:, column] += meaning.term_coef * later
        per_token = per_token + clipped_surrogate(advantages)
    d, top = log_p - log_q, p.topk(TOPK).indices
    if meaning.direct == "k1":
        per_token = per_token + clipped_surrogate(d.detach().clamp(-2, 2))
    elif meaning.direct:
        direct = {
            "k2": lambda: d.square() / 2,
            "k3": lambda: (d.exp() - d - 1).clamp(max=10),
            "forward_kl_topk": lambda: reference.kl(p.gather(-1, top), q.gather(-1, top)).clamp(min=0),
        }.get(meaning.direct, divergence)
        per_token = per_token + meaning.direct_coef * weights * direct()
    value = aggregate(per_token, mask, aggregation)
    return value.detach().float(), torch.autograd.grad(value, batch.student_logits)[0]
