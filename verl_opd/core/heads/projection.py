"""The matrix products of a linear head, a tile at a time: the logits, and the gradients that follow from theirs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_opd.core.divergences import Divergence, KlBlend, as_kl_blend
from verl_opd.core.heads.tiles import LOG2_E, TileBuffer, TileShape, spans

_MOST_UPCAST_IDS = 16_384


def _widens_in_products(hidden: Tensor, weight: Tensor) -> bool:
    """Whether the device multiplies these 16-bit operands into an fp32 result without upcasting them."""
    return (
        hidden.dtype == weight.dtype
        and hidden.dtype in (torch.bfloat16, torch.float16)
        and hidden.is_cuda
        and torch.version.hip is None
        and torch.cuda.get_device_capability(hidden.device) >= (8, 0)
    )


def _product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    if left.dtype == out.dtype:
        return torch.mm(left, right, out=out)
    return torch.mm(left, right, out_dtype=out.dtype, out=out)


def _add_product(left: Tensor, right: Tensor, total: Tensor) -> Tensor:
    if left.dtype != total.dtype:
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    if total.is_cpu and len(left) < 4 * torch.get_num_threads():
        # With so few rows for a thread, MKL adds each term to the total by itself, and the small ones are rounded away.
        return total.add_(_product(left, right, torch.empty_like(total)))  # `@` would follow autocast
    return total.addmm_(left, right)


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
        width = columns.stop - columns.start
        tile = self._tile.shaped(rows.stop - rows.start, width) if out is None else out
        for part in spans(width, width if self.weight.dtype == self._operand_dtype else _MOST_UPCAST_IDS):
            ids = slice(columns.start + part.start, columns.start + part.stop)
            _product(self.hidden[rows], self._weight_at(ids).T, tile[:, part])
        return tile

    def logits_at(self, ids: tuple[int, ...]) -> Tensor:
        """The logits of a few ids at every position, [T, len(ids)]."""
        weight = torch.stack([self.weight[each] for each in ids]).to(self._operand_dtype)  # a list as index would wait
        return _product(self.hidden, weight.T, self.buffer().shaped(len(self.hidden), len(ids)))

    def backpropagate(
        self, grad_tile: Tensor, rows: slice, columns: slice, grad_hidden: Tensor | None, grad_weight: Tensor | None
    ) -> None:
        """Add one tile's share to `grad_hidden` [T, H] and to `grad_weight` [columns, H], where they are wanted."""
        grad_tile = grad_tile.to(self._operand_dtype)
        if grad_hidden is not None:
            _add_product(grad_tile, self._weight_at(columns), grad_hidden[rows])
        if grad_weight is not None:
            _add_product(grad_tile.T, self.hidden[rows], grad_weight)

    def gradients(
        self,
        gradient_at: Callable[[slice, slice], Tensor],
        shape: TileShape,
        vocab_size: int,
        wants_hidden: bool,
        wants_weight: bool,
        weight_memory: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """From the gradient at each tile of logits: that of the hidden states, which autograd casts, and the weight's.

        The latter goes into any `weight_memory`, whose rows are written only after their first tile is made.
        """
        row_spans, weight = spans(len(self.hidden), shape.rows), self.weight
        grad_hidden = weight.new_zeros(self.hidden.shape, dtype=self.dtype) if wants_hidden else None
        grad_weight = weight.new_empty(weight.shape) if wants_weight and weight_memory is None else weight_memory
        # A single product sums in fp32 by itself, whatever the dtype of its result.
        sums_in_place = weight.dtype == self.dtype or (len(row_spans) == 1 and weight.dtype == self._operand_dtype)
        wide, covered = self.buffer(), vocab_size if row_spans else 0
        # The vocabulary is the outer loop, so that a 16-bit weight needs an fp32 sum of only one tile's ids.
        for columns in spans(covered, shape.columns):
            share = total = None if grad_weight is None else grad_weight[columns]
            if share is not None and not sums_in_place:
                total = wide.shaped(*share.shape)
            for rows in row_spans:
                grad_tile = gradient_at(rows, columns).to(self._operand_dtype)
                self.backpropagate(grad_tile, rows, columns, grad_hidden, None)
                if total is not None:
                    (_add_product if rows.start else _product)(grad_tile.T, self.hidden[rows], total)
            if share is not None and total is not None and total is not share:
                share.copy_(total)
        if grad_weight is not None:
            grad_weight[covered:].zero_()
        return grad_hidden, grad_weight

    def _weight_at(self, columns: slice) -> Tensor:
        weight = self.weight[columns]
        if weight.dtype == self._operand_dtype:
            return weight
        upcast = self._upcast_weight.shaped(*weight.shape)
        if columns != self._upcast_columns:
            upcast.copy_(weight)
            self._upcast_columns = columns
        return upcast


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

    @property
    def blend(self) -> KlBlend:
        blend = self.divergence and as_kl_blend(self.divergence)
        assert blend, "other divergences go by autograd"
        return blend

    def projection(self, hidden: Tensor, weight: Tensor) -> Projection:
        return Projection(hidden, weight, self.temperature, self.dtype)


class TeacherLogits:
    """A teacher's tiles, changed so that a divergence over tokens equals the one over symbols."""

    def __init__(self, student: Projection, hidden: Tensor, weight: Tensor, request: Request) -> None:
        self._projection, self._merged_ids = request.projection(hidden, weight), request.merged_ids
        self.vocab_size = len(weight)
        if self._merged_ids:
            # Splitting the teacher's merged mass in the student's proportions makes p/q the same at all these ids,
            # so their terms add up to the merged symbol's. No other split gives less, so the split needs no gradient.
            ours, theirs = (
                side.logits_at(self._merged_ids) / request.temperature for side in (student, self._projection)
            )
            self._merged_logits = (
                ours.log_softmax(dim=1) + theirs.logsumexp(dim=1, keepdim=True)
            ) * request.temperature

    def logits(self, rows: slice, columns: slice, out: Tensor | None = None) -> Tensor:
        logits = self._projection.logits(rows, columns, out)
        for place, merged_id in enumerate(self._merged_ids):
            if columns.start <= merged_id < columns.stop:
                logits[:, merged_id - columns.start] = self._merged_logits[rows, place]
        return logits
