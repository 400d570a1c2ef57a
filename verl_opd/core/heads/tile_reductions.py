"""Reductions over the vocabulary that see a block of positions one tile at a time."""

import math

import torch
from torch import Tensor

from verl_opd.core.heads.tiles import LOG2_E, MASKED, TileBuffer


class RunningSoftmax:
    """The normalizer of softmax(logits), the mean of a quantity under it and, if asked for, its entropy."""

    def __init__(self, scale: float, scratch: TileBuffer, entropy: bool = False) -> None:
        self._scale, self._scratch, self._has_entropy = scale, scratch, entropy
        # Each tile keeps its own shift until the end, which takes fewer small operations than rescaling as we go.
        self._shifts: list[Tensor] = []
        self._masses: list[Tensor] = []
        self._moments: list[Tensor] = []
        self._shifted_moments: list[Tensor] = []  # those of raw logits would lose the entropy's gradient to rounding

    def add(self, logits: Tensor, quantity: Tensor | None = None, overwrite: bool = False) -> None:
        """Take in a tile of raw logits, which `overwrite` destroys."""
        # The floor gives a row that is wholly masked a mass of 0.
        shift = logits.amax(dim=1, keepdim=True).clamp_(min=MASKED / 2).mul_(-self._scale)
        spares = self._scratch.shaped(self._has_entropy + (not overwrite), *logits.shape)
        shifted = torch.add(shift, logits, alpha=self._scale, out=logits if overwrite else spares[0])
        weights = torch.exp2(shifted, out=spares[-1] if self._has_entropy else shifted)
        self._shifts.append(shift)
        self._masses.append(weights.sum(dim=1, keepdim=True))
        if self._has_entropy:
            self._shifted_moments.append(shifted.mul_(weights).sum(dim=1, keepdim=True))
        if quantity is not None:
            self._moments.append(weights.mul_(quantity).sum(dim=1, keepdim=True))

    def log2_mass(self) -> Tensor:
        """[rows]; -inf where everything was masked."""
        return self._total(self._masses).log2_() - self._least_shift()

    def log2_total(self) -> Tensor:
        """[rows]. Probabilities that are made with the rounded `log2_mass` add up to 2 to this power, and not to 1."""
        return self._total(self._masses).log2_() - (self.log2_mass() + self._least_shift())

    def mean(self) -> Tensor:
        """[rows], of the quantity."""
        return self._total(self._moments) / self._total(self._masses)

    def entropy(self) -> Tensor:
        """[rows], in bits."""
        drops = self._least_shift()[:, None] - torch.cat(self._shifts, dim=1)
        moments = torch.cat(self._shifted_moments, dim=1) + torch.cat(self._masses, dim=1) * drops
        mass = self._total(self._masses)
        return mass.log2() - self._total([moments]) / mass

    def _least_shift(self) -> Tensor:
        return torch.cat(self._shifts, dim=1).amin(dim=1)

    def _total(self, by_tile: list[Tensor]) -> Tensor:
        """At the least shift."""
        shifts = torch.cat(self._shifts, dim=1)
        return (torch.cat(by_tile, dim=1) * (shifts.amin(dim=1, keepdim=True) - shifts).exp2_()).sum(dim=1)


class RunningTop:
    """The k largest logits of each row.

    torch.topk costs about as much per element as the product that made the logits. But the k largest logits lie in
    the k blocks with the largest maxima, so only maxima are ranked, and only those blocks are kept.
    """

    def __init__(self, k: int, rows: int, tile_columns: int, scratch: TileBuffer) -> None:
        self._k = k
        # Longer blocks leave fewer maxima to rank and more logits to carry along.
        self._block = 2 ** max(0, round(math.log2(tile_columns / (4 * k))))
        # Two pools take turns. Each has room for the kept blocks and, behind them, for a tile's newcomers.
        self._pool, self._next_pool = scratch.shaped(2, 2, rows * k, self._block)
        self._pool[0] = MASKED
        self._maxima = self._pool.new_full((rows, k), MASKED)
        self._first_ids = torch.zeros_like(self._maxima, dtype=torch.int64)
        self._row = torch.arange(rows, device=self._pool.device)[:, None]
        self._newcomer_places = torch.arange(rows * k, 2 * rows * k, device=self._pool.device).view(rows, k)

    def add(self, logits: Tensor, first_id: int) -> None:
        blocks = self._blocks(logits)
        self._keep_best(blocks, blocks.amax(dim=2), first_id)

    def ids(self) -> Tensor:
        """[rows, k], the likeliest first."""
        return self._ids_at(self._kept().topk(self._k).indices)

    def _blocks(self, logits: Tensor) -> Tensor:
        if missing := -logits.shape[1] % self._block:
            logits = torch.nn.functional.pad(logits, (0, missing), value=MASKED)
        return logits.view(len(logits), -1, self._block)

    def _keep_best(self, blocks: Tensor, maxima: Tensor, first_id: int) -> Tensor:
        """Returns the places [rows, k] of the blocks that stay, among the old ones followed by the new."""
        k, block = self._k, self._block
        self._maxima, chosen = torch.cat([self._maxima, maxima], dim=1).topk(k, sorted=False)
        is_new, old, new = chosen >= k, chosen.clamp(max=k - 1), (chosen - k).clamp_(min=0)
        self._first_ids = torch.where(is_new, first_id + new * block, self._first_ids.gather(1, old))
        # index_select copies a block at a time, where gather and where would go by the element.
        torch.index_select(blocks.view(-1, block), 0, (new + self._row * blocks.shape[1]).view(-1), out=self._pool[1])
        places = torch.where(is_new, self._newcomer_places, old + self._row * k)
        torch.index_select(self._pool.view(-1, block), 0, places.view(-1), out=self._next_pool[0])
        self._pool, self._next_pool = self._next_pool, self._pool
        return chosen

    def _kept(self) -> Tensor:
        return self._pool[0].view(len(self._row), -1)

    def _ids_at(self, places: Tensor) -> Tensor:
        return self._first_ids.gather(1, places // self._block) + places % self._block


class RunningTopAndRest(RunningTop):
    """The top k and the summed mass of everything else, in one pass: a block's mass counts once it drops out."""

    def __init__(self, k: int, rows: int, tile_columns: int, scratch: TileBuffer, temperature: float) -> None:
        super().__init__(k, rows, tile_columns, scratch)
        self._temperature = temperature
        self._log_masses = torch.full_like(self._maxima, -math.inf)
        self._dropped: list[Tensor] = []

    def add(self, logits: Tensor, first_id: int) -> None:
        """It destroys `logits`."""
        blocks = self._blocks(logits)
        maxima = blocks.amax(dim=2)
        chosen = self._keep_best(blocks, maxima, first_id)
        masses = blocks.sub_(maxima[..., None]).mul_(LOG2_E / self._temperature).exp2_().sum(dim=2)
        log_masses = masses.log_().add_(maxima, alpha=1 / self._temperature).masked_fill_(maxima == MASKED, -math.inf)
        log_masses = torch.cat([self._log_masses, log_masses], dim=1)
        self._log_masses = log_masses.gather(1, chosen)
        self._dropped.append(log_masses.scatter_(1, chosen, -math.inf).logsumexp(dim=1, keepdim=True))

    def finish(self, other_ids: Tensor, other_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The top ids and their raw logits [rows, k], and the log-sum-exp of the other tempered logits [rows].

        `other_ids` [rows, A] were masked in the tiles. They compete for the top, and never count among the others.
        """
        kept = self._kept()
        width = kept.shape[1]
        candidates = torch.cat([kept, other_logits], dim=1)
        logits, places = candidates.topk(self._k)
        ids = self._ids_at(places.clamp(max=width - 1))
        if other_ids.shape[1]:
            ids = torch.where(places < width, ids, other_ids.gather(1, (places - width).clamp(min=0)))
        left = candidates.scatter_(1, places, MASKED)[:, :width]
        left = left.masked_fill(left == MASKED, -math.inf).div_(self._temperature)
        return ids, logits, torch.cat([left, *self._dropped], dim=1).logsumexp(dim=1)
