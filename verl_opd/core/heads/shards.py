"""A head whose vocabulary is split over the ranks of a process group, as tensor parallelism splits it."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.heads.protocol import FullTeacher, Scores
from verl_opd.core.heads.tiles import MASKED
from verl_opd.core.log_probs import ABSENT, NO_ID


class ShardedHead:
    """Implements `Head` over each rank's head of an equal share of the ids. They exchange a few numbers a position.

    Every rank must hold the same positions and go on to compute the same loss. Each gets its own shard's gradient.
    A divergence over the full vocabulary needs whole rows, so only shards of logits can give one.
    """

    def __init__(self, shard: LinearHead | LogitsHead, group: dist.ProcessGroup) -> None:
        self.shard, self._group = shard, group
        self._first_id = dist.get_rank(group) * shard.size

    def rows(self, index: Tensor) -> "ShardedHead":
        return ShardedHead(self.shard.rows(index), self._group)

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
        size = self._local_size(vocab_size)
        local = self.shard.score(
            self._local_ids(ids, size), temperature=temperature, vocab_size=size or 1, entropy=entropy
        )
        scores = self._merged(ids, local, size)
        if topk:
            scores = replace(scores, top_ids=self.top(topk, ids[:, :0], vocab_size=vocab_size).ids)
        if teacher:
            assert isinstance(self.shard, LogitsHead), "a linear head must be whole for a full teacher"
            scores = replace(scores, divergence=self.shard.divergence(teacher, temperature, self._side_by_side))
        return scores

    @torch.no_grad()
    def top(
        self, k: int, also: Tensor, *, temperature: float = 1.0, vocab_size: int | None = None, entropy: bool = False
    ) -> Scores:
        size = self._local_size(vocab_size)
        local_k = min(k, size)
        local = self.shard.top(
            local_k, self._local_ids(also, size), temperature=temperature, vocab_size=size or 1, entropy=entropy
        )
        candidates, candidate_log_probs = local.ids[:, :local_k] + self._first_id, local.log_probs[:, :local_k]
        pad = torch.nn.functional.pad
        logits = self._side_by_side(pad(candidate_log_probs + local.log_norm[:, None], (0, k - local_k), value=MASKED))
        winners = logits.topk(k).indices
        ids = torch.cat([self._side_by_side(pad(candidates, (0, k - local_k))).gather(1, winners), also], dim=1)

        # This shard's scores at the winners. Its candidates that lost, and are not in `also`, join its rest.
        places = winners - dist.get_rank(self._group) * k
        places = places.masked_fill((places < 0) | (places >= local_k), local_k)
        log_probs = pad(candidate_log_probs, (0, 1), value=ABSENT)
        is_asked = pad((candidates[:, :, None] == also[:, None]).any(dim=2), (0, 1), value=True)
        losers = log_probs.masked_fill(is_asked.scatter(1, places, True), MASKED)
        rest = torch.logaddexp(local.rest, losers.logsumexp(dim=1))
        at_ids = torch.cat([log_probs.gather(1, places), local.log_probs[:, local_k:]], dim=1)
        return self._merged(ids, replace(local, log_probs=at_ids, rest=rest), size)

    def from_all_shards(self, local: Tensor) -> Tensor:
        """[...] -> [shards, ...]. Only this rank's entry has a gradient; the other ranks compute their own."""
        gathered = [
            torch.empty_like(local, memory_format=torch.contiguous_format)
            for _ in range(dist.get_world_size(self._group))
        ]
        dist.all_gather(gathered, local.detach().contiguous(), group=self._group)
        gathered[dist.get_rank(self._group)] = local
        return torch.stack(gathered)

    def _side_by_side(self, local: Tensor) -> Tensor:
        return self.from_all_shards(local).transpose(0, 1).flatten(1)

    def _local_size(self, vocab_size: int | None) -> int:
        """It is 0 on a shard that holds only padding."""
        return self.shard.size if vocab_size is None else min(max(0, vocab_size - self._first_id), self.shard.size)

    def _local_ids(self, ids: Tensor, size: int) -> Tensor:
        local = ids - self._first_id
        return local.masked_fill((local < 0) | (local >= size), NO_ID)

    def _merged(self, ids: Tensor, local: Scores, size: int) -> Scores:
        """`local` is normalized over this shard alone, and holds ABSENT at the other shards' ids."""
        entropy = torch.zeros_like(local.rest) if local.entropy is None else local.entropy
        per_row = torch.stack([local.rest, local.log_norm + (0 if size else MASKED), entropy], dim=1)
        shards = self.from_all_shards(torch.cat([local.log_probs, per_row], dim=1))  # [shards, T, K + 3]
        log_probs, (rests, log_norms, entropies) = shards[..., :-3], shards[..., -3:].unbind(-1)
        log_shares = log_norms.log_softmax(dim=0)
        log_probs = (log_probs + log_shares[..., None]).masked_fill(log_probs == ABSENT, MASKED)
        rests = (rests + log_shares).masked_fill(rests == ABSENT, MASKED)
        return Scores(
            ids=ids,
            log_probs=log_probs.amax(dim=0).clamp(min=ABSENT),
            rest=rests.logsumexp(dim=0).clamp(min=ABSENT),
            log_norm=log_norms.logsumexp(dim=0),
            entropy=None if local.entropy is None else (log_shares.exp() * (entropies - log_shares)).sum(dim=0),
        )
