"""Rows of unequal length as one flat tensor, and as padded groups of like length for code that takes [B, R].

B is the number of rows and R the longest. The N tokens that a mask keeps are numbered row by row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from verl_opd.config.memory.padding import MOST_PADDED, SPARE_NUMBERS


def rows_of_like_length(lengths: Sequence[int], spare: int) -> list[list[int]]:
    """Padded, each group takes at most `MOST_PADDED` times its tokens and `spare` more. Its rows keep their order."""
    groups: list[list[int]] = []
    tokens = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        tokens += lengths[row]
        if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= MOST_PADDED * tokens + spare:
            groups[-1].append(row)
        else:
            groups.append([row])
            tokens = lengths[row]
    return [sorted(group) for group in groups]


@dataclass(frozen=True)
class PaddedRows:
    """Some rows of a batch, padded to the longest of them."""

    rows: Tensor | slice  # of the batch's B
    slots: Tensor | slice  # of the batch's N
    places: tuple[Tensor, Tensor]  # of those tokens, within `shape`
    shape: tuple[int, int]

    def pad(self, values: Tensor) -> Tensor:
        """From the whole batch's [N, ...], with 0 wherever there is no token."""
        return values.new_zeros((*self.shape, *values.shape[1:])).index_put_(self.places, values[self.slots])

    def unpad(self, padded: Tensor) -> Tensor:
        return padded[self.places]


class RaggedRows:
    def __init__(self, mask: Tensor) -> None:
        """`mask` is nested or [B, R]."""
        kept, offsets = _values_and_offsets(mask)
        places = kept.nonzero()[:, 0]
        self.rows = torch.searchsorted(offsets, places, right=True) - 1  # [N]
        self.columns = places - offsets[self.rows]
        self.row_tokens = torch.searchsorted(places, offsets).diff()  # [B]
        on_host: list[list[int]] = torch.stack([offsets.diff(), self.row_tokens]).tolist()
        self.lengths, self.counts = on_host  # of each row: its positions, and the tokens kept
        self.device = places.device
        self._groups: dict[int, list[PaddedRows]] = {}

    def flat(self, field: Tensor) -> Tensor:
        """[N, ...] of a field with the mask's shape. Nothing is read at other positions."""
        values, offsets = _values_and_offsets(field)
        return values[offsets[self.rows] + self.columns]

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Views of [N, ...], one for each row."""
        return values.split(self.counts)

    @cached_property
    def is_last(self) -> Tensor:
        """[N], whether a token ends its row."""
        return self.rows.diff(append=self.rows.new_full((1,), -1)) != 0

    @cached_property
    def whole(self) -> PaddedRows:
        """All rows as one group, for code that compares rows with each other."""
        return PaddedRows(slice(None), slice(None), (self.rows, self.columns), (len(self.lengths), max(self.lengths)))

    def groups(self, width: int = 1) -> list[PaddedRows]:
        """For tensors with `width` numbers a token. Most batches are a single group."""
        if width not in self._groups:
            groups = rows_of_like_length(self.lengths, SPARE_NUMBERS // width)
            self._groups[width] = [self.whole] if len(groups) == 1 else [self._padded(rows) for rows in groups]
        return self._groups[width]

    def _padded(self, chosen: list[int]) -> PaddedRows:
        """Worked out on the host, so that nothing waits for the device."""
        all_counts, rows = torch.tensor(self.counts), torch.tensor(chosen)
        counts, ends = all_counts[rows], all_counts.cumsum(0)[rows]
        within = torch.repeat_interleave(counts)
        slots = torch.arange(len(within)) + (ends - counts.cumsum(0))[within]
        rows, within, slots = (each.to(self.device, non_blocking=True) for each in (rows, within, slots))
        shape = len(chosen), max(self.lengths[row] for row in chosen)
        return PaddedRows(rows, slots, (within, self.columns[slots]), shape)

    def by_token(self, function: Callable[[PaddedRows], Tensor], width: int = 1) -> Tensor:
        """[N], from a function that gives a value for each position of a group."""
        groups = self.groups(width)
        return _in_order([group.unpad(function(group)) for group in groups], [group.slots for group in groups])

    def by_row(self, function: Callable[[PaddedRows], Tensor]) -> Tensor:
        """[B], from a function that gives a value for each row of a group."""
        groups = self.groups()
        return _in_order([function(group) for group in groups], [group.rows for group in groups])

    def row_sums(self, values: Tensor) -> Tensor:
        """[B]. Unlike a scatter's, they are the same on every rank that holds these rows."""
        return self.by_row(lambda group: group.pad(values).sum(dim=1))


def _values_and_offsets(field: Tensor) -> tuple[Tensor, Tensor]:
    if field.is_nested:
        return field.values(), field.offsets()  # type: ignore[attr-defined]
    return field.flatten(0, 1), torch.arange(len(field) + 1, device=field.device) * field.shape[1]


def _in_order(parts: list[Tensor], places: list[Tensor | slice]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    values, order = torch.cat(parts), torch.cat([each for each in places if isinstance(each, Tensor)])
    return values.new_zeros(values.shape).index_put_((order,), values)
