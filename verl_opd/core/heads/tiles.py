"""Logits one tile at a time: the tile sizes, the matrix products, and which ids fall in which tile."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_opd.core.divergences import Divergence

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
# Reasoned, not measured: each kernel gets 32 MiB or more, which hides its launch, and 2,048 rows reuse each weight
# often enough for the products to be bound by arithmetic.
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


def _widens_in_products(hidden: Tensor, weight: Tensor) -> bool:
    """Whether the device multiplies these 16-bit operands into an fp32 result without upcasting them."""
    return (
        hidden.dtype == weight.dtype
        and hidden.dtype in (torch.bfloat16, torch.float16)
        and hidden.is_cuda
        and torch.version.hip is None
        and torch.cuda.get_device_capability(hidden.device) >= (8, 0)
    )


class Projection:
    """`hidden @ weight.T` and its gradients, by tiles, summed in `dtype`. It lives for one forward or backward pass.

    Tiles hold raw logits. The temperature is folded into `scale`, which later passes apply for free.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, temperature: float, dtype: torch.dtype) -> None:
        self.dtype, self.device, self.temperature = dtype, hidden.device, temperature
        self.scale = LOG2_E / temperature  # from raw logits to bits
        widens = dtype == torch.float32 and _widens_in_products(hidden, weight)
        self._operand_dtype = hidden.dtype if widens else dtype
        self.hidden, self.weight = hidden.to(self._operand_dtype), weight
        self._tile = self.buffer()
        self._upcast_weight = TileBuffer(self._operand_dtype, self.device)
        self._upcast_columns: slice | None = None

    def buffer(self) -> TileBuffer:
        return TileBuffer(self.dtype, self.device)

    def logits(self, rows: slice, columns: slice, out: Tensor | None = None) -> Tensor:
        """One tile. Without `out`, the next one overwrites it."""
        tile = self._tile.shaped(rows.stop - rows.start, columns.stop - columns.start) if out is None else out
        return self._product(self.hidden[rows], self._weight_at(columns).T, tile)

    def logits_at(self, ids: tuple[int, ...]) -> Tensor:
        """The logits of a few ids at every position, [T, len(ids)]."""
        weight = self.weight[list(ids)].to(self._operand_dtype)
        return self._product(self.hidden, weight.T, self.buffer().shaped(len(self.hidden), len(ids)))

    def backpropagate(
        self, grad_tile: Tensor, rows: slice, columns: slice, grad_hidden: Tensor | None, grad_weight: Tensor | None
    ) -> None:
        """Add one tile's share to `grad_hidden` [T, H] and to `grad_weight` [columns, H], where they are wanted."""
        grad_tile = grad_tile.to(self._operand_dtype)
        if grad_hidden is not None:
            self._add_product(grad_hidden[rows], grad_tile, self._weight_at(columns))
        if grad_weight is not None:
            self._add_product(grad_weight, grad_tile.T, self.hidden[rows])

    def _weight_at(self, columns: slice) -> Tensor:
        weight = self.weight[columns]
        if weight.dtype == self._operand_dtype:
            return weight
        upcast = self._upcast_weight.shaped(*weight.shape)
        if columns != self._upcast_columns:
            upcast.copy_(weight)
            self._upcast_columns = columns
        return upcast

    def _product(self, left: Tensor, right: Tensor, out: Tensor) -> Tensor:
        if left.dtype == self.dtype:
            return torch.mm(left, right, out=out)
        return torch.mm(left, right, out_dtype=self.dtype, out=out)

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if left.dtype == self.dtype:
            total.addmm_(left, right)
        else:
            total.add_(torch.mm(left, right, out_dtype=self.dtype))


@dataclass(frozen=True)
class Request:
    """Everything about one call of a head that is not a tensor."""

    temperature: float
    vocab_size: int
    dtype: torch.dtype
    entropy: bool = False
    topk: int = 0
    divergence: Divergence | None = None  # from a teacher's whole distribution
    merged_ids: tuple[int, ...] = ()

    def projection(self, hidden: Tensor, weight: Tensor) -> Projection:
        return Projection(hidden, weight, self.temperature, self.dtype)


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


def first_copies(ids: Tensor) -> Tensor:
    """True at the first slot of each distinct id in a row, and False at repeats and unused slots."""
    ordered, slots = ids.sort(dim=-1, stable=True)
    first = ordered >= 0
    first[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    return torch.empty_like(first).scatter_(1, slots, first)
