"""Reductions over the vocabulary that see a block of positions one tile at a time."""

import math

import torch
from torch import Tensor

from verl_opd.core.tiles import MASKED, TileBuffer


class RunningSoftmax:
    """The normalizer of softmax(logits), and the mean of one quantity under it."""

    def __init__(self, scale: float, scratch: TileBuffer) -> None:
        self._scale, self._scratch = scale, scratch
        # Each tile keeps its own shift until the end, which takes fewer small operations than rescaling as we go.
        self._shifts: list[Tensor] = []
        self._masses: list[Tensor] = []
        self._moments: list[Tensor] = []

    def add(self, logits: Tensor, quantity: Tensor | None = None, *, overwrite: bool = False) -> None:
        """Take in a tile of raw logits, which `overwrite` allows to be destroyed."""
        # The floor gives a row that is wholly masked a mass of 0.
        shift = logits.amax(dim=1, keepdim=True).clamp_(min=MASKED / 2).mul_(-self._scale)
        weights = logits if overwrite else self._scratch.shaped(*logits.shape)
        torch.add(shift, logits, alpha=self._scale, out=weights).exp2_()
        self._shifts.append(shift)
        self._masses.append(weights.sum(dim=1, keepdim=True))
        if quantity is not None:
            self._moments.append(weights.mul_(quantity).sum(dim=1, keepdim=True))

    def log2_mass(self) -> Tensor:
        """[rows]; -inf where everything was masked."""
        least_shift, factors = self._common_scale()
        return (torch.cat(self._masses, dim=1) * factors).sum(dim=1).log2_() - least_shift

    def mean(self) -> Tensor:
        """[rows], of the quantity."""
        _, factors = self._common_scale()
        moment, mass = ((torch.cat(parts, dim=1) * factors).sum(dim=1) for parts in (self._moments, self._masses))
        return moment / mass

    def _common_scale(self) -> tuple[Tensor, Tensor]:
        shifts = torch.cat(self._shifts, dim=1)
        least = shifts.amin(dim=1)
        return least, (least[:, None] - shifts).exp2_()


class RunningTop:
    """The k largest logits of each row.

    torch.topk costs about as much per element as the product that made the logits. But the k largest logits lie in
    the k blocks with the largest maxima, so only maxima are ranked, and only those blocks are kept.
    """

    def __init__(self, k: int, tile_columns: int) -> None:
        self._k = k
        # Longer blocks leave fewer maxima to rank and more logits to carry along.
        self._block = 2 ** max(0, round(math.log2(tile_columns / (4 * k))))
        self._kept: tuple[Tensor, Tensor, Tensor] | None = None  # maxima [R, k], first ids [R, k], logits [R, k, block]

    def add(self, logits: Tensor, first_id: int) -> None:
        rows, columns = logits.shape
        k, block = self._k, self._block
        if columns % block:
            logits = torch.nn.functional.pad(logits, (0, -columns % block), value=-math.inf)
        blocks = logits.view(rows, -1, block)
        if self._kept is None:
            nothing = logits.new_full((rows, k, block), -math.inf)
            self._kept = nothing[..., 0], torch.zeros(rows, k, dtype=torch.int64, device=logits.device), nothing
        old_maxima, old_first_ids, old_blocks = self._kept
        maxima, chosen = torch.cat([old_maxima, blocks.amax(dim=2)], dim=1).topk(k, sorted=False)
        is_new, old, new = chosen >= k, chosen.clamp(max=k - 1), (chosen - k).clamp_(min=0)
        first_ids = torch.where(is_new, first_id + new * block, old_first_ids.gather(1, old))
        self._kept = maxima, first_ids, torch.where(is_new[..., None], _take(blocks, new), _take(old_blocks, old))

    def ids(self) -> Tensor:
        """[rows, k], the likeliest first."""
        assert self._kept is not None
        _, first_ids, blocks = self._kept
        places = blocks.flatten(1).topk(self._k).indices
        return first_ids.gather(1, places // self._block) + places % self._block


def _take(blocks: Tensor, chosen: Tensor) -> Tensor:
    """`blocks[r, chosen[r, i]]`, copied a block at a time where gather would go by the element."""
    rows, count, block = blocks.shape
    flat = chosen + count * torch.arange(rows, device=chosen.device)[:, None]
    return blocks.view(-1, block).index_select(0, flat.flatten()).view(rows, -1, block)
