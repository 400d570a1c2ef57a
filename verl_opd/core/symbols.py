"""Distributions cut down to a few symbols and a tail. A symbol is a token, or all the stop tokens taken as one."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from verl_opd.core.heads.protocol import Head, Scores
from verl_opd.core.log_probs import ABSENT, NO_ID, log_remaining_mass


@cache
def _on_device(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """Made once, since a copy from the host waits for the device."""
    return torch.tensor(ids, dtype=torch.long, device=device)


@dataclass(frozen=True)
class SharedVocabulary:
    """What student and teacher are compared on, as one of them sees it."""

    size: int  # the ids that both models have; either may pad its vocabulary beyond them
    stop_ids: tuple[int, ...]
    merge_stops: bool
    temperature: float = 1.0
    model_size: int | None = None  # this model's ids; None if no stop id lies beyond them

    @property
    def known_stop_ids(self) -> tuple[int, ...]:
        return tuple(token for token in self.stop_ids if self.model_size is None or token < self.model_size)

    @property
    def scored_size(self) -> int:
        """The ids that this model's distribution spans: the shared ones, and on to its last merged stop."""
        return max([self.size, *(token + 1 for token in self.known_stop_ids if self.merged_ids)])

    def readable(self, ids: Tensor) -> Tensor:
        """For an id that it lacks, this model reads its own stop token, or else token 0."""
        lacking = ids >= (self.model_size or self.size)
        return torch.where(lacking, self.is_stop(ids) * next(iter(self.known_stop_ids), 0), ids)

    @property
    def merged_ids(self) -> tuple[int, ...]:
        return self.stop_ids if self.merge_stops and len(self.stop_ids) > 1 else ()

    def is_stop(self, ids: Tensor) -> Tensor:
        return torch.isin(ids, _on_device(self.stop_ids, ids.device))

    def symbols(self, ids: Tensor) -> Tensor:
        """The merged stop symbol goes by the first stop id. An id that one model lacks is no symbol."""
        if self.merged_ids:
            ids = ids.masked_fill(self.is_stop(ids), self.stop_ids[0])
        return ids.masked_fill(ids >= self.size, NO_ID)

    def ids_asked_with(self, topk: int) -> int:
        """The width of `ids_to_ask_for`."""
        return topk + len(self.stop_ids) + 1

    def stops_and_sampled(self, sampled: Tensor) -> Tensor:
        """[T] -> [T, stop ids + 1]: the ids that every score needs beside its top k."""
        stops = _on_device(self.stop_ids, sampled.device).to(sampled.dtype).expand(len(sampled), len(self.stop_ids))
        ids = torch.cat([stops, sampled[:, None]], dim=1)
        return ids.masked_fill(ids >= self.scored_size, NO_ID)


@dataclass(frozen=True)
class SymbolScores:
    """One model's log-probs at T positions."""

    ids: Tensor  # [T, K] distinct symbols, or NO_ID
    log_probs: Tensor  # [T, K]
    tail: Tensor  # [T], of all other symbols together
    sampled: Tensor  # [T], of the sampled token's symbol
    stop: Tensor  # [T], of any stop token
    peak: Tensor  # [T], of the likeliest token that was scored
    entropy: Tensor | None = None  # [T], over all tokens

    def with_tail(self) -> Tensor:
        return torch.cat([self.log_probs, self.tail[:, None]], dim=1)


def at_tokens(scores: SymbolScores, tokens: Tensor) -> SymbolScores:
    """`tokens` is a mask or an index."""
    values = (scores.ids, scores.log_probs, scores.tail, scores.sampled, scores.stop, scores.peak)
    entropy = None if scores.entropy is None else scores.entropy[tokens]
    return replace(SymbolScores(*(each[tokens] for each in values)), entropy=entropy)


def is_among(ids: Tensor, candidates: Tensor) -> Tensor:
    """[T, A], [T, B] -> [T, A], row by row and without an [T, A, B] comparison. NO_ID is among nothing."""
    if candidates.shape[1] == 0:
        return torch.zeros_like(ids, dtype=torch.bool)
    ordered = candidates.sort(dim=1).values
    place = torch.searchsorted(ordered, ids.contiguous()).clamp(max=ordered.shape[1] - 1)
    return (ordered.gather(1, place) == ids) & (ids != NO_ID)


def at_symbols(scores: Scores, symbols: Tensor, sampled: Tensor, vocabulary: SharedVocabulary) -> SymbolScores:
    """Regroups token scores into `symbols` [T, K] and a tail. `scores` must cover those symbols and `sampled`."""
    # Sorting puts repeats of an id side by side, so that each token counts once.
    ids, order = scores.ids.sort(dim=1)
    repeated = torch.zeros_like(ids, dtype=torch.bool)
    repeated[:, 1:] = ids[:, 1:] == ids[:, :-1]
    log_probs = scores.log_probs.gather(1, order).masked_fill(repeated | (ids == NO_ID), ABSENT)

    def total(chosen: Tensor) -> Tensor:
        return log_probs.masked_fill(~chosen, ABSENT).logsumexp(dim=1)

    stop = total(vocabulary.is_stop(ids))
    place = torch.searchsorted(ids, symbols.contiguous()).clamp(max=ids.shape[1] - 1)
    at = log_probs.gather(1, place).masked_fill(symbols == NO_ID, ABSENT)
    if vocabulary.merged_ids:
        at = torch.where(vocabulary.is_stop(symbols), stop[:, None], at)
    token_symbols = vocabulary.symbols(ids)
    return SymbolScores(
        ids=symbols,
        log_probs=at,
        tail=torch.logaddexp(scores.rest, total(~is_among(token_symbols, symbols))),
        sampled=total((token_symbols == vocabulary.symbols(sampled)[:, None]) & (token_symbols != NO_ID)),
        stop=stop,
        peak=log_probs.detach().amax(dim=1),
        entropy=scores.entropy,
    )


def _likeliest_symbols(
    ids: Tensor, log_probs: Tensor, stop: Tensor, k: int, vocabulary: SharedVocabulary
) -> tuple[Tensor, Tensor]:
    """The top k symbols and their log-probs, from distinct tokens [T, >= k] and the log-prob of stopping [T]."""
    ids = ids.masked_fill(ids >= vocabulary.size, NO_ID)
    if vocabulary.merged_ids:
        stop_symbol = torch.where(stop > ABSENT / 2, vocabulary.stop_ids[0], NO_ID)
        ids = torch.cat([ids.masked_fill(vocabulary.is_stop(ids), NO_ID), stop_symbol[:, None]], dim=1)
        log_probs = torch.cat([log_probs, stop[:, None]], dim=1)
    top = log_probs.masked_fill(ids == NO_ID, -math.inf).topk(k, dim=1)
    return ids.gather(1, top.indices), top.values


def top_symbols(
    head: Head, k: int, sampled: Tensor, vocabulary: SharedVocabulary, entropy: bool = False
) -> SymbolScores:
    """A model's own top k symbols, without gradient."""
    size = vocabulary.scored_size
    tokens = min(k + len(vocabulary.merged_ids) + size - vocabulary.size, size)  # that many may be no symbol
    also = vocabulary.stops_and_sampled(sampled)
    scores = head.top(tokens, also, temperature=vocabulary.temperature, vocab_size=size, entropy=entropy)
    stop = scores.log_probs[:, tokens:-1].logsumexp(dim=1)
    symbols, _ = _likeliest_symbols(scores.ids[:, :tokens], scores.log_probs[:, :tokens], stop, k, vocabulary)
    return at_symbols(scores, symbols, sampled, vocabulary)


def from_server(
    top_ids: Tensor, top_log_probs: Tensor, sampled: Tensor, sampled_log_probs: Tensor, vocabulary: SharedVocabulary
) -> SymbolScores:
    """The same from a server's top k tokens. A stop token outside them is unseen, and stays in the tail."""

    def total(chosen: Tensor) -> Tensor:
        """Few rows choose any token, and logsumexp is the dearest step here."""
        rows, totals = chosen.any(dim=1), torch.full_like(sampled_log_probs, ABSENT)
        totals[rows] = top_log_probs[rows].masked_fill(~chosen[rows], ABSENT).logsumexp(dim=1)
        return totals

    stop = total(vocabulary.is_stop(top_ids))
    # The sampled token must not change the support, or the divergence would depend on the draw.
    symbols, log_probs = _likeliest_symbols(top_ids, top_log_probs, stop, top_ids.shape[1], vocabulary)
    is_stop, is_in_top = vocabulary.is_stop(sampled), (top_ids == sampled[:, None]).any(dim=1)
    stop = torch.where(is_stop & ~is_in_top, torch.logaddexp(stop, sampled_log_probs), stop)
    of_symbol = torch.where(is_stop & bool(vocabulary.merged_ids), stop, sampled_log_probs)
    return SymbolScores(
        ids=symbols,
        log_probs=log_probs.masked_fill(symbols == NO_ID, ABSENT),
        tail=torch.logaddexp(log_remaining_mass(top_log_probs), total(vocabulary.symbols(top_ids) == NO_ID)),
        sampled=of_symbol.masked_fill(vocabulary.symbols(sampled) == NO_ID, ABSENT),
        stop=stop,
        peak=top_log_probs.amax(dim=1),
    )


def ids_to_ask_for(symbols: Tensor, sampled: Tensor, vocabulary: SharedVocabulary) -> Tensor:
    """[T, K + stop ids + 1]: the tokens whose log-probs give those of the `symbols` and of the sampled token."""
    return torch.cat([symbols, vocabulary.stops_and_sampled(sampled)], dim=1)


def from_chosen_ids(symbols: Tensor, log_probs: Tensor, sampled: Tensor, vocabulary: SharedVocabulary) -> SymbolScores:
    """From a server's `log_probs` at `ids_to_ask_for`."""
    nothing = torch.full((len(sampled),), ABSENT)
    scores = Scores(ids_to_ask_for(symbols, sampled, vocabulary), log_probs, rest=nothing, log_norm=nothing)
    found = at_symbols(scores, symbols, sampled, vocabulary)
    return replace(found, tail=log_remaining_mass(found.log_probs))
