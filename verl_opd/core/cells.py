"""The student beside a teacher with another tokenizer. Both are compared on cells, each named by a student's token."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from verl_opd.core.comparison import (
    DivergenceChoice,
    SamplingSpec,
    TruncatedForwardKL,
    overlap_ratio,
    score_beside_policy,
    topk_outputs,
)
from verl_opd.core.divergences import forward_kl
from verl_opd.core.heads.protocol import Head, Scores
from verl_opd.core.heads.tiles import first_copies
from verl_opd.core.log_probs import ABSENT, NO_ID, bound_impossible
from verl_opd.core.symbols import SymbolScores


@dataclass(frozen=True)
class Folding:
    """Tables over the student's ids, with NO_ID where there is nothing."""

    symbols: Tensor  # the one id that stands for all with the same bytes, or for all stop tokens
    parents: Tensor  # the longest shorter symbol that it starts with
    is_shared: Tensor  # whether the teacher has it too

    @cached_property
    def aliases(self) -> Tensor:
        """The ids for which another one stands."""
        ids = torch.arange(len(self.symbols), device=self.symbols.device)
        return ids[(self.symbols != ids) & (self.symbols != NO_ID)]

    def to(self, device: torch.device | int) -> "Folding":
        return Folding(self.symbols.to(device), self.parents.to(device), self.is_shared.to(device))


@dataclass(frozen=True)
class MoreCells:
    """What a teacher's k likeliest cells leave out, at T tokens. Most have no more, so nothing is padded."""

    counts: Tensor  # [T]
    ids: Tensor  # [sum of counts]
    log_probs: Tensor  # the same
    tail: Tensor  # [T], once these are taken out of it
    is_inside: Tensor  # [T], whether the token starts inside one of the teacher's

    @staticmethod
    def joined(parts: Sequence["MoreCells"]) -> "MoreCells":
        return MoreCells(*(torch.cat([getattr(part, each.name) for part in parts]) for each in fields(MoreCells)))

    @staticmethod
    def none() -> "MoreCells":
        numbers, values = torch.zeros(0, dtype=torch.long), torch.zeros(0)
        return MoreCells(numbers, numbers.int(), values, values, numbers.bool())

    def added_to(self, top: SymbolScores, tokens: Tensor) -> tuple[SymbolScores, Tensor]:
        """All cells, and `is_inside`, at those `tokens` of the T, on the device of their `top`."""
        counts, device = self.counts[tokens], top.ids.device
        columns = torch.arange(int(counts.max()) if len(tokens) else 0)
        is_unused = columns >= counts[:, None]
        places = ((self.counts.cumsum(0) - self.counts)[tokens, None] + columns).masked_fill(is_unused, 0)
        ids = torch.cat([top.ids, self.ids[places].masked_fill(is_unused, NO_ID).to(top.ids)], dim=1)
        log_probs = torch.cat([top.log_probs, self.log_probs[places].masked_fill(is_unused, ABSENT).to(device)], dim=1)
        cells = replace(top, ids=ids, log_probs=log_probs, tail=self.tail[tokens].to(device))
        return cells, self.is_inside[tokens].to(device)


def score_spelling(head: Head, sampled: Tensor, sampling: SamplingSpec, folding: Folding) -> dict[str, Tensor]:
    """`score_policy`, and the `symbol_log_probs` that are comparable with such a teacher's."""
    return _score(head, sampled.new_empty((len(sampled), 0)), sampled, sampling, folding)[0]


def compare_cells(
    head: Head,
    sampled: Tensor,
    teacher: SymbolScores,
    is_inside: Tensor,
    sampling: SamplingSpec,
    folding: Folding,
    k: int,
    choice: DivergenceChoice | TruncatedForwardKL | None = None,
    with_distribution: bool = False,
) -> dict[str, Tensor]:
    """As `comparison.compare`, with the student's own top `k` folded into the teacher's cells."""
    own_top = head.top(k, teacher.ids[:, :0], vocab_size=sampling.vocab_size).ids
    outputs, scores = _score(head, torch.cat([teacher.ids, own_top], dim=1), sampled, sampling, folding)
    width, top_symbols = teacher.ids.shape[1], folding.symbols[own_top]
    places = _places(folding.symbols[scores.ids], teacher.ids)
    places[:, width : width + k] = _folded_places(top_symbols, teacher.ids, is_inside, folding)
    masses = _summed_by_place(scores, places, width)
    # An unused slot then holds the same on both sides, and adds nothing to any divergence.
    student = replace(teacher, log_probs=bound_impossible(masses[:, :-1]), tail=masses[:, -1])

    outputs |= topk_outputs(student, teacher, overlap_ratio(teacher.ids, top_symbols), choice)
    # Inside a token the teacher's tail is unknown, and only forward KL does without it.
    inside = forward_kl(student.with_tail(), teacher.with_tail())
    outputs["topk_reverse_kl"] = torch.where(is_inside, inside.detach(), outputs["topk_reverse_kl"])
    if choice:
        outputs["divergence"] = torch.where(is_inside, inside, outputs["divergence"])
    if with_distribution:
        outputs["student_dist"] = torch.cat([student.log_probs[:, :k], masses[:, k:].logsumexp(1, keepdim=True)], 1)
    return outputs


def _score(
    head: Head, ids: Tensor, sampled: Tensor, sampling: SamplingSpec, folding: Folding
) -> tuple[dict[str, Tensor], Scores]:
    """In the scores, a repeat of an id holds ABSENT."""
    symbol = folding.symbols[sampled][:, None]
    ids = torch.cat([ids, folding.aliases.expand(len(ids), -1), symbol, sampled[:, None]], dim=1)
    outputs, scores = score_beside_policy(head, ids, sampled, sampling, 1.0, sampling.vocab_size)
    log_probs = scores.log_probs.masked_fill(~first_copies(ids), ABSENT)
    outputs["symbol_log_probs"] = log_probs.masked_fill(folding.symbols[ids] != symbol, ABSENT).logsumexp(dim=1)
    return outputs, replace(scores, log_probs=log_probs)


def _places(symbols: Tensor, cells: Tensor) -> Tensor:
    """[T, A], [T, W] -> [T, A]: the column of each symbol among the cells, or W, which is the tail's."""
    width = cells.shape[1]
    ordered, columns = cells.sort(dim=1)
    found = torch.searchsorted(ordered, symbols.contiguous()).clamp(max=width - 1)
    return columns.gather(1, found).masked_fill((ordered.gather(1, found) != symbols) | (symbols == NO_ID), width)


def _folded_places(symbols: Tensor, cells: Tensor, is_inside: Tensor, folding: Folding) -> Tensor:
    """The place of each symbol's longest prefix among the cells."""
    width = cells.shape[1]
    places, rows = torch.full_like(symbols, width), torch.arange(len(symbols), device=symbols.device)
    while len(rows):
        found = _places(symbols, cells[rows])
        places[rows] = torch.minimum(places[rows], found)
        # A shared token with no name is in the teacher's tail, and so is all that starts with it.
        is_done = (found < width) | (symbols == NO_ID) | (folding.is_shared[symbols] & ~is_inside[rows, None])
        symbols = folding.parents[symbols].masked_fill(is_done, NO_ID)
        is_left = (symbols != NO_ID).any(dim=1)
        symbols, rows = symbols[is_left], rows[is_left]
    return places


def _summed_by_place(scores: Scores, places: Tensor, width: int) -> Tensor:
    """[T, width + 1], in log space. The tokens that were not scored go to the last place."""
    values = torch.cat([scores.log_probs, scores.rest[:, None]], dim=1)
    places = torch.nn.functional.pad(places, (0, 1), value=width)
    largest = values.new_full((len(values), width + 1), ABSENT).scatter_reduce(1, places, values.detach(), "amax")
    sums = torch.zeros_like(largest).scatter_add(1, places, (values - largest.gather(1, places)).exp())
    return largest + sums.masked_fill(sums == 0, 1).log()
