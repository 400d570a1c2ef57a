"""Runs of tokens that a teacher with another tokenizer can rate only together."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Chunks:
    """Of a batch [B, R]. With no `starts`, each token is a chunk, and nothing is computed."""

    live: Tensor
    starts: Tensor | None = None  # whether a token is its chunk's first

    def total(self, values: Tensor) -> Tensor:
        """Each token gets its chunk's sum and keeps its own gradient, so a loss on the sums counts each chunk once."""
        if self.starts is None:
            return values
        return self._sums(values.detach()) + (values - values.detach())

    def share(self, totals: Tensor) -> Tensor:
        """Divides each chunk's value among its tokens."""
        return totals if self.starts is None else totals / self._sums(self.live.float()).clamp(min=1)

    def firsts(self, mask: Tensor) -> Tensor:
        """The first of each chunk's tokens that `mask` keeps."""
        if self.starts is None:
            return mask
        numbers = self.starts.cumsum(dim=1)
        latest = numbers.masked_fill(~mask, 0).cummax(dim=1).values
        return mask & (numbers > torch.nn.functional.pad(latest, (1, -1)))

    def _sums(self, values: Tensor) -> Tensor:
        assert self.starts is not None
        numbers = (self.starts.cumsum(dim=1) - 1).clamp(min=0)
        sums = torch.zeros_like(values).scatter_add(1, numbers, values.masked_fill(~self.live, 0))
        return sums.gather(1, numbers).masked_fill(~self.live, 0)
