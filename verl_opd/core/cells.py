"""The student beside a teacher with another tokenizer. Both are compared on cells, each named by a student's token."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from verl_opd.core.comparison import SamplingSpec, overlap_ratio, score_beside_policy
from verl_opd.core.heads.protocol import Head, Scores
from verl_opd.core.heads.tiles import first_copies
from verl_opd.core.log_probs import ABSENT, NO_ID, bound_impossible

# Which of the student's longer tokens count towards a cell: none, those that the teacher lacks, or all.
FOLDS_NOTHING, FOLDS_UNSHARED, FOLDS_ALL = range(3)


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


def score_spelling(head: Head, sampled: Tensor, sampling: SamplingSpec, folding: Folding) -> dict[str, Tensor]:
    """`score_policy`, and the `symbol_log_probs` that are comparable with such a teacher's."""
    return _score(head, sampled.new_empty((len(sampled), 0)), sampled, sampling, folding)[0]


def score_cells(
    head: Head, sampled: Tensor, cells: Tensor, folds: Tensor, sampling: SamplingSpec, folding: Folding
) -> dict[str, Tensor]:
    """`score_spelling`, and `student_dist` [T, K + 1] on the `cells` [T, K], with its own top K folded into them."""
    k = cells.shape[1]
    student_top = head.top(k, cells[:, :0], vocab_size=sampling.vocab_size).ids
    outputs, scores = _score(head, torch.cat([cells, student_top], dim=1), sampled, sampling, folding)
    top_symbols, places = folding.symbols[student_top], _places(folding.symbols[scores.ids], cells)
    places[:, k : 2 * k] = _folded_places(top_symbols, cells, folds, folding)
    masses = _summed_by_place(scores, places, k)
    # An unused slot then holds the same on both sides, and adds nothing to any divergence.
    outputs["student_dist"] = torch.cat([bound_impossible(masses[:, :-1]), masses[:, -1:]], dim=1)
    return outputs | {"overlap_ratio": overlap_ratio(cells, top_symbols)}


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


def _folded_places(symbols: Tensor, cells: Tensor, folds: Tensor, folding: Folding) -> Tensor:
    """The place of each symbol, or else of its longest prefix among the cells that takes it."""
    width, folds = cells.shape[1], torch.nn.functional.pad(folds, (0, 1), value=FOLDS_NOTHING)
    places, rows = _places(symbols, cells), torch.arange(len(symbols), device=symbols.device)
    needed, widest = torch.full_like(symbols, FOLDS_UNSHARED), folds.amax(dim=1, keepdim=True)
    while len(rows):
        # The teacher gives a token that it has for itself, and so has said what there is to say of all that follows.
        needed = needed.masked_fill(folding.is_shared[symbols], FOLDS_ALL)
        is_done = (places[rows] < width) | (symbols == NO_ID) | (needed > widest[rows])
        symbols = folding.parents[symbols].masked_fill(is_done, NO_ID)
        is_left = (symbols != NO_ID).any(dim=1)
        symbols, needed, rows = symbols[is_left], needed[is_left], rows[is_left]
        found = _places(symbols, cells[rows])
        places[rows] = torch.where(folds[rows].gather(1, found) >= needed, found, places[rows])
    return places


def _summed_by_place(scores: Scores, places: Tensor, width: int) -> Tensor:
    """[T, width + 1], in log space. The tokens that were not scored go to the last place."""
    values = torch.cat([scores.log_probs, scores.rest[:, None]], dim=1)
    places = torch.nn.functional.pad(places, (0, 1), value=width)
    largest = values.new_full((len(values), width + 1), ABSENT).scatter_reduce(1, places, values.detach(), "amax")
    sums = torch.zeros_like(largest).scatter_add(1, places, (values - largest.gather(1, places)).exp())
    return largest + sums.masked_fill(sums == 0, 1).log()
