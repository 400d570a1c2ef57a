"""Draws one token by vLLM's rules: penalty, temperature, min-p, top-k, then top-p."""

import math
from collections.abc import Sequence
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

    def draw(self, logits: Tensor, context: Sequence[int], generator: torch.Generator) -> tuple[int, float]:
        """The next token, and its value under `logprobs_mode`."""
        raw = logits.float()
        processed = self._penalized(raw, context)
        if self.temperature == 0:
            token = int(processed.argmax())
        else:
            processed = self._truncated(processed / self.temperature)
            token = int(torch.multinomial(processed.softmax(dim=0), 1, generator=generator))
        stage, quantity = self.logprobs_mode.split("_")
        values = {"raw": raw, "tempered": raw / (self.temperature or 1), "processed": processed}[stage]
        return token, float((values.log_softmax(dim=0) if quantity == "logprobs" else values)[token])

    def _penalized(self, logits: Tensor, context: Sequence[int]) -> Tensor:
        if self.repetition_penalty == 1:
            return logits
        seen = torch.tensor(list(context))
        penalty = torch.where(logits[seen] > 0, 1 / self.repetition_penalty, self.repetition_penalty)
        return logits.index_put((seen,), logits[seen] * penalty)

    def _truncated(self, logits: Tensor) -> Tensor:
        if self.min_p > 0:
            logits = logits.masked_fill(logits < logits.max() + math.log(self.min_p), -math.inf)
        if 0 < self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], -math.inf)
        if self.top_p < 1:
            probs, order = logits.softmax(dim=0).sort(descending=True)
            logits = logits.index_fill(0, order[probs.cumsum(dim=0) - probs >= self.top_p], -math.inf)
        return logits
