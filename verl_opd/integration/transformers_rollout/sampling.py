"""Draws one token for each row by vLLM's rules: penalty, temperature, min-p, top-k, then top-p."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    logprobs_mode: str = "processed_logprobs"

    def draw(
        self, logits: Tensor, contexts: Iterable[list[int]], generators: Sequence[torch.Generator]
    ) -> list[tuple[int, float]]:
        """Each row's next token, and its value under `logprobs_mode`. The host waits once for all rows."""
        raw = logits.float()
        processed = self._penalized(raw, contexts)
        if self.temperature == 0:
            tokens = processed.argmax(dim=1, keepdim=True)
            best = torch.zeros_like(tokens)
        else:
            processed = self._truncated(processed / self.temperature)
            # As torch.multinomial draws, but each row by its own generator, so that no row depends on its batch.
            noise = torch.empty_like(processed)
            for row, generator in zip(noise, generators, strict=True):
                row.exponential_(generator=generator)
            best, tokens = (processed.softmax(dim=1) / noise).max(dim=1, keepdim=True)
        stage, quantity = self.logprobs_mode.split("_")
        values = raw / (self.temperature or 1) if stage == "tempered" else {"raw": raw, "processed": processed}[stage]
        values = (values.log_softmax(dim=1) if quantity == "logprobs" else values).gather(1, tokens)
        drawn = torch.cat([tokens.double(), values.double(), best.double()], dim=1).tolist()
        if any(math.isnan(score) for _, _, score in drawn):
            raise RuntimeError("The model's logits hold nan or inf, so no token can be drawn.")
        return [(int(token), value) for token, value, _ in drawn]

    def _penalized(self, logits: Tensor, contexts: Iterable[list[int]]) -> Tensor:
        if self.repetition_penalty == 1:
            return logits
        rows = [list(set(context)) for context in contexts]
        width = max(map(len, rows))
        seen = torch.tensor([row + row[:1] * (width - len(row)) for row in rows], device=logits.device)
        at_seen = logits.gather(1, seen)
        penalty = torch.where(at_seen > 0, 1 / self.repetition_penalty, self.repetition_penalty)
        return logits.scatter(1, seen, at_seen * penalty)

    def _truncated(self, logits: Tensor) -> Tensor:
        if self.min_p > 0:
            logits = logits.masked_fill(logits < logits.amax(dim=1, keepdim=True) + math.log(self.min_p), -math.inf)
        if 0 < self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        if self.top_p < 1:
            probs, order = logits.softmax(dim=1).sort(descending=True)
            is_cut = probs.cumsum(dim=1) - probs >= self.top_p
            logits = logits.masked_fill(is_cut.scatter(1, order, is_cut), -math.inf)
        return logits
