"""A head over logits that already exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from verl_opd.core.divergences import on_support
from verl_opd.core.heads.protocol import FullTeacher, Scores
from verl_opd.core.heads.tiles import MASKED
from verl_opd.core.log_probs import ABSENT, NO_ID, at_least_fp32, merge_columns

_CHUNK_ELEMENTS = 1 << 25


class LogitsHead:
    """Implements `Head` on `logits` [T, V]."""

    def __init__(self, logits: Tensor) -> None:
        self._logits, self.size = logits, logits.shape[1]

    def rows(self, index: Tensor) -> "LogitsHead":
        return LogitsHead(self._logits[index])

    def score(
        self,
        ids: Tensor,
        *,
        temperature: float = 1.0,
        vocab_size: int | None = None,
        entropy: bool = False,
        topk: int = 0,
        teacher: FullTeacher | None = None,
    ) -> Scores:
        def summarize(logits: Tensor, chunk_ids: Tensor) -> Tensor:
            return _summary(at_least_fp32(logits[:, :vocab_size]) / temperature, chunk_ids, entropy)

        summary = self._in_chunks(summarize, ids, self.size)
        picked, (rest, log_norm, mean_logit) = summary[:, :-3], summary[:, -3:].unbind(-1)
        return Scores(
            ids=ids,
            log_probs=(picked - log_norm[:, None]).clamp(min=ABSENT),
            rest=(rest - log_norm).clamp(min=ABSENT),
            log_norm=log_norm,
            entropy=log_norm - mean_logit if entropy else None,
            top_ids=self._top_ids(topk, vocab_size) if topk else None,
            divergence=self.divergence(teacher, temperature) if teacher else None,
        )

    @torch.no_grad()
    def top(
        self, k: int, also: Tensor, *, temperature: float = 1.0, vocab_size: int | None = None, entropy: bool = False
    ) -> Scores:
        ids = torch.cat([self._top_ids(k, vocab_size), also], dim=1)
        return self.score(ids, temperature=temperature, vocab_size=vocab_size, entropy=entropy)

    def divergence(
        self, teacher: FullTeacher, temperature: float, whole: Callable[[Tensor], Tensor] = lambda logits: logits
    ) -> Tensor:
        """Where these logits are one shard of the vocabulary, `whole` fetches the rest of a few rows."""
        weight = at_least_fp32(teacher.weight)

        def as_symbols(logits: Tensor) -> Tensor:
            return merge_columns((at_least_fp32(logits) / temperature).log_softmax(dim=1), teacher.merged_ids)

        def compare(logits: Tensor, teacher_hidden: Tensor) -> Tensor:
            with torch.autocast(weight.device.type, enabled=False):
                teacher_logits = teacher_hidden.to(weight.dtype) @ weight.T
            student = as_symbols(whole(logits)[:, : len(weight)])
            return on_support(teacher.divergence, student, as_symbols(teacher_logits), "renormalize")

        # An early stop is an exception, which would pass for a failure of a user's divergence.
        with set_checkpoint_early_stop(False):
            return self._in_chunks(compare, teacher.hidden, max(self.size, len(weight)))

    def _in_chunks(self, function: Any, per_position: Tensor, width: int) -> Tensor:
        """Recomputes each chunk in backward, so that no fp32 copy of all the logits is ever alive."""
        rows = max(1, _CHUNK_ELEMENTS // width)
        chunks = zip(self._logits.split(rows), per_position.split(rows), strict=True)
        return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])

    @torch.no_grad()
    def _top_ids(self, k: int, vocab_size: int | None) -> Tensor:
        chunks = self._logits[:, :vocab_size].split(max(1, _CHUNK_ELEMENTS // self.size))
        return torch.cat([chunk.topk(k).indices for chunk in chunks])


def _summary(logits: Tensor, ids: Tensor, entropy: bool) -> Tensor:
    """[T, K + 3]: the logits at ids, then the log-sum-exp of the others, that of all, and the mean logit."""
    width = logits.shape[1]
    is_unused = (ids == NO_ID) | (ids >= width)
    picked = logits.gather(1, ids.clamp(0, width - 1)).masked_fill(is_unused, MASKED)
    is_picked = logits.new_zeros((len(logits), width + 1), dtype=torch.bool)
    is_picked.scatter_(1, ids.masked_fill(is_unused, width), True)
    # Not -inf, since the gradient of a log-sum-exp over nothing else is NaN.
    rest = logits.masked_fill(is_picked[:, :width], MASKED).logsumexp(dim=1)
    mean_logit = torch.zeros_like(rest)
    if entropy:
        mean_logit = (logits.softmax(dim=1) * logits.masked_fill(logits <= MASKED, 0)).sum(dim=1)
    return torch.cat([picked, torch.stack([rest, logits.logsumexp(dim=1), mean_logit], dim=1)], dim=1)
