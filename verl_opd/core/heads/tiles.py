"""Logits one tile at a time: the tile sizes, their memory, and which ids fall in which tile."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Tiles are exponentiated in base 2, which on a CPU costs a quarter of base e.
LOG2_E = math.log2(math.e)
# The logit of a token that is left out. Finite, so that its probability times itself is 0 and not NaN.
MASKED = -1e30


@dataclass(frozen=True)
class TileShape:
    rows: int  # positions
    columns: int  # vocabulary ids


@dataclass(frozen=True)
class TileSizes:
    plain: TileShape
    ranking: TileShape  # for top-k, which pays per tile and row, and so wants wider tiles
    strip_rows: int  # positions whose whole rows of logits may be held at once


# Measured on one AMD EPYC core. Widths avoid powers of two, whose rows compete for the same cache sets.
_CPU_SIZES = TileSizes(plain=TileShape(1024, 1056), ranking=TileShape(512, 8256), strip_rows=64)
# Each kernel gets 32 MiB or more, which hides its launch. On an H100, tiles four times as large save only a seventh.
_ACCELERATOR_SIZES = TileSizes(plain=TileShape(2048, 4096), ranking=TileShape(1024, 8192), strip_rows=256)


def tile_sizes(device: torch.device) -> TileSizes:
    return _CPU_SIZES if device.type == "cpu" else _ACCELERATOR_SIZES


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class TileBuffer:
    """Memory for one tile, allocated on first use and then reused: fresh memory would cost page faults."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._memory = torch.empty(0, dtype=dtype, device=device)

    def shaped(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if size > self._memory.numel():
            self._memory = self._memory.new_empty(size)
        return self._memory[:size].view(shape)


class KeptLogits:
    """The first positions' logits, which wait for backward in the memory of the weight's gradient.

    As many positions fit as the weight is wide. Backward need not make those again, and replaces them tile by tile.
    """

    def __init__(self, weight: Tensor, positions: int) -> None:
        self.memory, self._positions = weight.new_empty(weight.shape), positions

    def keep(self, logits: Tensor, rows: slice, columns: slice) -> None:
        if rows.start == 0:
            self._at(columns).copy_(logits[: self._positions])

    def restore(self, logits: Tensor, rows: slice, columns: slice) -> int:
        """Returns how many of the tile's rows it has filled."""
        return 0 if rows.start else len(logits[: self._positions].copy_(self._at(columns)))

    def _at(self, columns: slice) -> Tensor:
        width = columns.stop - columns.start
        return self.memory[columns].view(-1)[: self._positions * width].view(self._positions, width)


class IdsByTile:
    """Where `ids` [T, K] lie in each tile. Sorting them once spares the tile loops a mask and a host sync per tile."""

    def __init__(self, ids: Tensor, vocab_size: int, shape: TileShape) -> None:
        self._shape = shape
        self._tiles_across = -(-vocab_size // shape.columns)
        tile_count = -(-len(ids) // shape.rows) * self._tiles_across
        row = torch.arange(len(ids), device=ids.device)[:, None]
        across = ids // shape.columns
        first_id = across * shape.columns
        width = (vocab_size - first_id).clamp_(max=shape.columns)
        cells = row % shape.rows * width + ids - first_id
        # Unused slots sort behind the last tile.
        tile = (row // shape.rows * self._tiles_across + across).masked_fill_(ids < 0, tile_count)
        tile, self._slots = tile.flatten().sort(stable=True)
        self._cells = cells.flatten()[self._slots]
        self._starts = torch.searchsorted(tile, torch.arange(tile_count + 1, device=ids.device)).tolist()

    def within(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """Matching indices into the flattened `ids` and into the flattened tile."""
        tile = rows.start // self._shape.rows * self._tiles_across + columns.start // self._shape.columns
        span = slice(self._starts[tile], self._starts[tile + 1])
        return self._slots[span], self._cells[span]


def copy_cells(tile: Tensor, cells: Tensor, picked: Tensor, slots: Tensor) -> None:
    """From a tile into `picked` [T, K], at the indices of `IdsByTile.within`."""
    picked.view(-1).index_copy_(0, slots, tile.view(-1).index_select(0, cells))


def require_ids_between(ids: Tensor, lowest: int, vocab_size: int) -> None:
    """It waits for the device."""
    if ids.numel():
        least, greatest = torch.stack(ids.aminmax()).tolist()
        if least < lowest or greatest >= vocab_size:
            stray = least if least < lowest else greatest
            raise ValueError(f"ids must lie between 0 and {vocab_size - 1}, but one is {stray}.")


def first_copies(ids: Tensor) -> Tensor:
    """True at the first slot of each distinct id in a row, and False at repeats and unused slots."""
    ordered, slots = ids.sort(dim=-1, stable=True)
    first = ordered >= 0
    first[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    return torch.empty_like(first).scatter_(1, slots, first)
