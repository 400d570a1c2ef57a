"""Everything that the objectives need to know of a student at T positions, next to what its teacher said there."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_opd.core.divergences import Divergence, forward_kl, on_support, reverse_kl
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.protocol import FullTeacher, Head, Scores
from verl_opd.core.log_probs import NO_ID, bound_impossible, is_impossible
from verl_opd.core.sampled_tail import SAMPLED_TAIL, reverse_kl_share, tail_term
from verl_opd.core.symbols import SharedVocabulary, SymbolScores, at_symbols, ids_to_ask_for, is_among, top_symbols

SUPPORTS = ("teacher_topk", "student_topk", "full")
# Only a metric reads the student's own top k. Above this many logits, it is found at a sample of the positions.
_RANKED_LOGITS, _WIDEST_STRIDE = 1 << 21, 63


@dataclass(frozen=True)
class SamplingSpec:
    """The distribution that rollouts sample from."""

    temperature: float
    vocab_size: int


@dataclass(frozen=True)
class DivergenceChoice:
    function: Divergence
    support: str = "teacher_topk"
    tail: str = "bucket"


@dataclass(frozen=True)
class TruncatedForwardKL:
    """verl's own loss on the teacher's top k, which is no divergence: it ignores the tail."""

    log_prob_min_clamp: float | None = None


@dataclass(frozen=True)
class TeacherStates:
    """A teacher's last hidden states [T, H] and its head [V, H]: its whole distribution, in little space."""

    hidden: Tensor
    weight: Tensor
    vocabulary: SharedVocabulary | None = None  # as the teacher sees it, if that differs
    kernel: str = "auto"


def score_policy(head: Head, sampled: Tensor, sampling: SamplingSpec) -> dict[str, Tensor]:
    """`log_probs` of the sampled tokens and the `entropy`, each [T]."""
    scores = head.score(
        sampled[:, None], temperature=sampling.temperature, vocab_size=sampling.vocab_size, entropy=True
    )
    return _policy_outputs(scores)


def score_student(
    head: Head, sampled: Tensor, sampling: SamplingSpec, vocabulary: SharedVocabulary
) -> dict[str, Tensor]:
    """`score_policy`, and the `symbol_log_probs` that are comparable with a teacher's."""
    no_symbols = sampled.new_empty((len(sampled), 0))
    return _score_both_views(head, no_symbols, no_symbols, sampled, sampling, vocabulary, None)[0]


def compare(
    head: Head,
    sampled: Tensor,
    teacher: SymbolScores,
    sampling: SamplingSpec,
    vocabulary: SharedVocabulary,
    choice: DivergenceChoice | TruncatedForwardKL | None = None,
    states: TeacherStates | None = None,
    with_distribution: bool = False,
    chosen: SymbolScores | None = None,
) -> dict[str, Tensor]:
    """`score_student`, the diagnostics and, given a `choice`, the `divergence`. Each is [T].

    `with_distribution` adds `student_dist` [T, K + 1]: the student on the teacher's top k, and its tail. Under the
    sampled tail, `divergence` is the bucket's, and the loss adds the `tail_term`. For the student's top k, a
    teacher without `states` gives `chosen`: its scores at symbols that the student has named before.
    """
    support = choice.support if isinstance(choice, DivergenceChoice) else "teacher_topk"
    full = None
    if isinstance(choice, DivergenceChoice) and states and support == "full":
        weight = states.weight[: vocabulary.size]
        full = FullTeacher(states.hidden, weight, choice.function, vocabulary.merged_ids)
    ids = teacher.ids
    if states and support == "student_topk":
        students_top = top_symbols(head, ids.shape[1], sampled, vocabulary).ids
        chosen = _teacher_at(states, students_top, sampled, states.vocabulary or vocabulary)
    if chosen:
        ids = torch.cat([ids, chosen.ids], dim=1)

    # An odd stride does not keep to one place in answers of a round length.
    k, stride = teacher.ids.shape[1], min(len(ids) * vocabulary.size // _RANKED_LOGITS | 1, _WIDEST_STRIDE)
    outputs, scores, student = _score_both_views(
        head, ids, teacher.ids, sampled, sampling, vocabulary, full, topk=k if stride == 1 else 0
    )
    if scores.top_ids is None:
        overlap = _sampled_overlap(head, teacher.ids, vocabulary, stride)
    else:
        overlap = overlap_ratio(teacher.ids, vocabulary.symbols(scores.top_ids))
    on_teachers_top = choice if support == "teacher_topk" else None
    outputs |= topk_outputs(student, teacher, overlap, on_teachers_top)
    if with_distribution:
        outputs["student_dist"] = student.with_tail()
    if not isinstance(choice, DivergenceChoice):
        return outputs
    if scores.divergence is not None:
        return outputs | {"divergence": scores.divergence}
    if not on_teachers_top:
        if chosen is None:
            raise ValueError(f"support={support} needs the teacher's hidden states.")
        student, teacher = at_symbols(scores, chosen.ids, sampled, vocabulary), chosen
        outputs["divergence"] = _topk_divergence(student, teacher, choice)
    if choice.tail == SAMPLED_TAIL:
        log_ratio = scores.log_probs[:, -1] - outputs["log_probs"].detach()
        term = tail_term(student, teacher, vocabulary.symbols(sampled), log_ratio)
        outputs["tail_term"] = reverse_kl_share(choice.function) * term
    return outputs


def topk_outputs(
    student: SymbolScores,
    teacher: SymbolScores,
    overlap: Tensor,
    choice: DivergenceChoice | TruncatedForwardKL | None,
) -> dict[str, Tensor]:
    """The diagnostics and, given a `choice`, the `divergence`, from both sides' scores at the teacher's symbols."""
    outputs = _diagnostics(student, teacher) | {"overlap_ratio": overlap}
    if isinstance(choice, TruncatedForwardKL):
        value, floored = truncated_forward_kl(
            student.log_probs, teacher.log_probs, teacher.ids, choice.log_prob_min_clamp
        )
        outputs["divergence"], clamped = value.clamp(min=0), (floored | (value < 0)).float()
        outputs["clamped"] = torch.maximum(outputs["clamped"], clamped)
    elif choice:
        outputs["divergence"] = _topk_divergence(student, teacher, choice)
    return outputs


def overlap_ratio(teachers_top: Tensor, students_top: Tensor) -> Tensor:
    return is_among(teachers_top, students_top).sum(dim=1) / (teachers_top != NO_ID).sum(dim=1).clamp(min=1)


@torch.no_grad()
def _sampled_overlap(head: Head, teachers_top: Tensor, vocabulary: SharedVocabulary, stride: int) -> Tensor:
    """[T]. The middle one of each `stride` positions stands for them all."""
    count, k = teachers_top.shape
    middles = torch.arange(stride // 2, count + stride // 2, stride, device=teachers_top.device).clamp_(max=count - 1)
    theirs = teachers_top[middles]
    ours = head.rows(middles).top(k, theirs[:, :0], vocab_size=vocabulary.scored_size).ids
    return overlap_ratio(theirs, vocabulary.symbols(ours))[:, None].expand(-1, stride).flatten()[:count]


def score_beside_policy(
    head: Head, ids: Tensor, sampled: Tensor, sampling: SamplingSpec, temperature: float, vocab_size: int, **more: Any
) -> tuple[dict[str, Tensor], Scores]:
    """`score_policy`, and the scores at `ids`, which end with `sampled`. A view of its own costs a second pass."""
    same_view = (sampling.temperature, sampling.vocab_size) == (temperature, vocab_size)
    scores = head.score(ids, temperature=temperature, vocab_size=vocab_size, entropy=same_view, **more)
    return _policy_outputs(scores) if same_view else score_policy(head, sampled, sampling), scores


def _policy_outputs(scores: Scores) -> dict[str, Tensor]:
    assert scores.entropy is not None
    return {"log_probs": scores.log_probs[:, -1], "entropy": scores.entropy}


def _score_both_views(
    head: Head,
    ids: Tensor,
    symbols: Tensor,
    sampled: Tensor,
    sampling: SamplingSpec,
    vocabulary: SharedVocabulary,
    full: FullTeacher | None,
    topk: int = 0,
) -> tuple[dict[str, Tensor], Scores, SymbolScores]:
    """`score_student`, the scores at `ids`, and those at the `symbols` among them."""
    asked = ids_to_ask_for(ids, sampled, vocabulary)
    view = vocabulary.temperature, vocabulary.scored_size
    outputs, scores = score_beside_policy(head, asked, sampled, sampling, *view, topk=topk, teacher=full)
    student = at_symbols(scores, symbols, sampled, vocabulary)
    # A padding id that only the student has is impossible for the teacher, and so is pushed down like any other.
    is_symbol = vocabulary.symbols(sampled) != NO_ID
    outputs["symbol_log_probs"] = torch.where(is_symbol, student.sampled, outputs["log_probs"])
    return outputs, scores, student


@torch.no_grad()
def _teacher_at(states: TeacherStates, symbols: Tensor, sampled: Tensor, vocabulary: SharedVocabulary) -> SymbolScores:
    ids = ids_to_ask_for(symbols, sampled, vocabulary)
    head = LinearHead(states.hidden, states.weight, states.kernel)
    scores = head.score(ids, temperature=vocabulary.temperature, vocab_size=vocabulary.scored_size)
    return at_symbols(scores, symbols, sampled, vocabulary)


def _topk_divergence(student: SymbolScores, teacher: SymbolScores, choice: DivergenceChoice) -> Tensor:
    # The heads sum each tail exactly, so the bucket is passed as one more symbol and not left to be inferred.
    ours, theirs = (side.log_probs if choice.tail == "renormalize" else side.with_tail() for side in (student, teacher))
    return on_support(choice.function, ours, theirs, "renormalize")


def truncated_forward_kl(log_q: Tensor, log_p: Tensor, ids: Tensor, floor: float | None) -> tuple[Tensor, Tensor]:
    """verl's sum over the teacher's top k, which may be negative, and where the floor touched it."""
    used, log_p = ids != NO_ID, bound_impossible(log_p)
    clamped = torch.zeros_like(used)
    if floor is not None:
        clamped = used & ((log_q < floor) | (log_p < floor))
        # The gradient passes the clamp: a token that the student has all but lost is the one it most needs.
        log_q = log_q + (log_q.clamp(min=floor) - log_q).detach()
        log_p = log_p.clamp(min=floor)
    return forward_kl(log_q.masked_fill(~used, 0), log_p.masked_fill(~used, 0)), clamped.any(dim=-1)


@torch.no_grad()
def _diagnostics(student: SymbolScores, teacher: SymbolScores) -> dict[str, Tensor]:
    used = teacher.ids != NO_ID
    impossible = is_impossible(teacher.sampled) | (used & is_impossible(teacher.log_probs)).any(dim=1)
    return {
        "topk_reverse_kl": _topk_divergence(student, teacher, DivergenceChoice(reverse_kl)),
        "student_mass": student.log_probs.exp().sum(dim=1),
        "teacher_mass": teacher.log_probs.exp().sum(dim=1),
        "clamped": impossible.float(),
    }
