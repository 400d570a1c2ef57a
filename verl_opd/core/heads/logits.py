"""A head over logits that already exist, whole or split by vocabulary over a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from verl_opd.core.divergences import on_support
from verl_opd.core.heads.protocol import FullTeacher, Scores
from verl_opd.core.log_probs import ABSENT, at_least_fp32, merge_columns

# A logit with no mass. Finite, because the gradient of a log-sum-exp over nothing but -inf is NaN.
_MASKED = -1e30
_CHUNK_ELEMENTS = 1 << 25


class LogitsHead:
    """Implements `Head` on `logits` [T, V / shards]. Shards exchange a few numbers a position, never the vocabulary.

    Every rank of `group` must go on to compute the same loss, as tensor-parallel ranks do.
    """

    def __init__(self, logits: Tensor, group: dist.ProcessGroup | None = None) -> None:
        self._logits = logits
        self._group = group if group is not None and dist.get_world_size(group) > 1 else None
        self._first_id = dist.get_rank(self._group) * logits.shape[-1] if self._group else 0
        self._chunk_rows = max(1, _CHUNK_ELEMENTS // logits.shape[-1])

    def rows(self, index: Tensor) -> "LogitsHead":
        return LogitsHead(self._logits[index], self._group)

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
            return self._summarize_shard(self._scaled(logits, temperature, vocab_size), chunk_ids, entropy)

        shards = self._from_all_shards(self._in_chunks(summarize, ids))  # [shards, T, K + 3]
        picked, (rest, log_total, mean_logit) = shards[..., :-3], shards[..., -3:].unbind(-1)
        log_norm = log_total.logsumexp(dim=0)
        return Scores(
            ids=ids,
            log_probs=(picked.amax(dim=0) - log_norm[:, None]).clamp(min=ABSENT),
            rest=(rest.logsumexp(dim=0) - log_norm).clamp(min=ABSENT),
            entropy=log_norm - (log_total.softmax(dim=0) * mean_logit).sum(dim=0) if entropy else None,
            top_ids=self._top_ids(topk, vocab_size) if topk else None,
            divergence=self._full_divergence(teacher, temperature) if teacher else None,
        )

    @torch.no_grad()
    def top(
        self, k: int, also: Tensor, *, temperature: float = 1.0, vocab_size: int | None = None, entropy: bool = False
    ) -> Scores:
        ids = torch.cat([self._top_ids(k, vocab_size), also], dim=1)
        return self.score(ids, temperature=temperature, vocab_size=vocab_size, entropy=entropy)

    def _in_chunks(self, function: Any, per_position: Tensor) -> Tensor:
        """Recomputes each chunk in backward, so that no fp32 copy of all the logits is ever alive."""
        chunks = zip(self._logits.split(self._chunk_rows), per_position.split(self._chunk_rows), strict=True)
        return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])

    def _scaled(self, logits: Tensor, temperature: float, vocab_size: int | None) -> Tensor:
        scaled = at_least_fp32(logits) / temperature
        if vocab_size is not None:
            scaled[:, max(0, vocab_size - self._first_id) :] = _MASKED
        return scaled

    def _summarize_shard(self, logits: Tensor, ids: Tensor, entropy: bool) -> Tensor:
        """[T, K + 3]: the logits at ids, then the log-sum-exp of the others, that of all, and the mean logit."""
        width = logits.shape[1]
        local_ids = ids - self._first_id
        owned = (local_ids >= 0) & (local_ids < width)
        picked = logits.gather(1, local_ids.clamp(0, width - 1)).masked_fill(~owned, _MASKED)
        is_picked = logits.new_zeros((len(logits), width + 1), dtype=torch.bool)
        is_picked.scatter_(1, local_ids.masked_fill(~owned, width), True)
        rest = logits.masked_fill(is_picked[:, :width], _MASKED).logsumexp(dim=1)
        log_total = logits.logsumexp(dim=1)
        mean_logit = torch.zeros_like(rest)
        if entropy:
            mean_logit = (logits.softmax(dim=1) * logits.masked_fill(logits <= _MASKED, 0)).sum(dim=1)
        return torch.cat([picked, torch.stack([rest, log_total, mean_logit], dim=1)], dim=1)

    @torch.no_grad()
    def _top_ids(self, k: int, vocab_size: int | None) -> Tensor:
        local_k = min(k, self._logits.shape[1])
        tops = [self._scaled(chunk, 1.0, vocab_size).topk(local_k) for chunk in self._logits.split(self._chunk_rows)]
        logits = torch.cat(self._from_all_shards(torch.cat([top.values for top in tops])).unbind(), dim=1)
        ids = torch.cat([top.indices for top in tops]) + self._first_id
        return torch.cat(self._from_all_shards(ids).unbind(), dim=1).gather(1, logits.topk(k).indices)

    def _full_divergence(self, teacher: FullTeacher, temperature: float) -> Tensor:
        if self._group:
            raise NotImplementedError("A full-vocabulary divergence needs whole logits, not a tensor-parallel shard.")
        weight = at_least_fp32(teacher.weight)

        def as_symbols(logits: Tensor) -> Tensor:
            return merge_columns((at_least_fp32(logits) / temperature).log_softmax(dim=1), teacher.merged_ids)

        def compare(logits: Tensor, teacher_hidden: Tensor) -> Tensor:
            with torch.autocast(weight.device.type, enabled=False):
                teacher_logits = teacher_hidden.to(weight.dtype) @ weight.T
            student = as_symbols(logits[:, : len(weight)])
            return on_support(teacher.divergence, student, as_symbols(teacher_logits), "renormalize")

        # An early stop is an exception, which would pass for a failure of a user's divergence.
        with set_checkpoint_early_stop(False):
            return self._in_chunks(compare, teacher.hidden)

    def _from_all_shards(self, local: Tensor) -> Tensor:
        """[...] -> [shards, ...]. Only this rank's entry has a gradient; the other ranks compute their own."""
        if not self._group:
            return local[None]
        gathered = [torch.empty_like(local) for _ in range(dist.get_world_size(self._group))]
        dist.all_gather(gathered, local.detach().contiguous(), group=self._group)
        gathered[dist.get_rank(self._group)] = local
        return torch.stack(gathered)
