"""The reverse KL inside the tail bucket, estimated from the sampled token. The idea is EMA-PG's (arXiv:2602.04417).

With S the compared symbols, Q and P the two masses outside them, and y drawn from any μ that covers the vocabulary:

    KL(q‖p) = KL_bucket(q‖p) + E[ 1[y ∉ S] · q(y)/μ(y) · sg[log(q(y)/p(y)) − log(Q/P)] ]

This holds for the value and for the gradient.
"""

import torch
from torch import Tensor

from verl_opd.core.divergences import Divergence, as_kl_blend
from verl_opd.core.log_probs import NO_ID, bound_impossible
from verl_opd.core.symbols import SymbolScores

SAMPLED_TAIL = "sampled"
_LARGEST_LOG_RATIO = 20  # as in verl's importance weights


def reverse_kl_share(function: Divergence) -> float:
    """The weight of KL(q‖p) in a divergence, which is 0 if it has no such term."""
    blend = as_kl_blend(function)
    return blend.weight if blend and not blend.to_mixture else 0.0


def tail_term(student: SymbolScores, teacher: SymbolScores, symbols: Tensor, log_ratio: Tensor) -> Tensor:
    """[T], what the bucket leaves out of KL(q‖p), in expectation over tokens that the policy draws.

    Args:
        student, teacher: the scores of both at the same symbols.
        symbols: [T], the symbol of each sampled token, or NO_ID.
        log_ratio: [T], log q(y) − sg log policy(y) of the sampled token itself, since several tokens may share a
            symbol. q is the student as it is compared. The gradient flows only through this.
    """
    with torch.no_grad():
        in_tail = (symbols != NO_ID) & (student.ids != symbols[:, None]).all(dim=1)
        gap = (student.sampled - bound_impossible(teacher.sampled)) - (student.tail - bound_impossible(teacher.tail))
    return log_ratio.exp() * gap.masked_fill(~in_tail, 0)


@torch.no_grad()
def staleness_ratio(log_probs: Tensor, drawn_from: Tensor, drawn: Tensor) -> Tensor:
    """policy(y)/μ(y), which turns `tail_term` into an expectation over μ. It is 0 for tokens that were not `drawn`."""
    return (log_probs - drawn_from).clamp(max=_LARGEST_LOG_RATIO).exp().masked_fill(~drawn, 0)
