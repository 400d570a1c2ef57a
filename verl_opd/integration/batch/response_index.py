"""Where the response tokens are in a rank's batch, and the one-token shift of a model's outputs.

A "live" token is a response token that the loss mask keeps. The model's output for a token sits one position before it.
"""

from functools import cached_property

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.ragged import RaggedRows
from verl_opd.training.scores import RowId


class ResponseIndex(RaggedRows):
    """Of the N live tokens. Making one waits for the device, and using it does not."""

    def __init__(self, data: TensorDict) -> None:
        super().__init__(data["loss_mask"])
        self.data = data
        self.teachers = batch_layout.teachers_by_seat(data)
        self._offsets, self._response_offsets = data["input_ids"].offsets(), data["responses"].offsets()
        self._positions = (self._offsets[1:] - self._response_offsets.diff() - 1)[self.rows] + self.columns

    @cached_property
    def row_ids(self) -> list[RowId]:
        return batch_layout.row_ids(self.data)

    @cached_property
    def taught_rows(self) -> Tensor:
        """[B], whether the row has a teacher."""
        has_teacher = [max(teachers) != batch_layout.NO_TEACHER for teachers in zip(*self.teachers, strict=True)]
        return torch.tensor(has_teacher).to(self.device, non_blocking=True)

    @cached_property
    def on_policy_rows(self) -> Tensor:
        """[B], whether the student wrote the answer."""
        return (~batch_layout.is_given(self.data)).to(self.device, non_blocking=True)

    @cached_property
    def taught(self) -> Tensor:
        return self.taught_rows[self.rows]

    @cached_property
    def on_policy(self) -> Tensor:
        return self.on_policy_rows[self.rows]

    def slots(self) -> Tensor:
        """For each position of the packed sequences, the number of the live token that it predicts, or -1."""
        slots = torch.full_like(self.data["input_ids"].values(), -1)
        slots[self._positions] = torch.arange(len(self._positions), device=slots.device)
        return slots

    def as_sequences(self, packed: Tensor) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(packed, self._offsets)

    def at_live(self, field: str) -> Tensor:
        """[N, ...] of a field with an entry for each response token."""
        return self.flat(self.data[field])

    def live_outputs(self, output: Tensor) -> Tensor:
        """[N, ...] of a model's output, which has an entry for each position of prompt and response."""
        return output.values()[self._positions]

    def with_outputs_at(self, output: Tensor | None, slots: Tensor, values: Tensor) -> Tensor:
        """A model's output, or else zeros, with `values` at the live tokens numbered `slots`."""
        packed = values.new_zeros(len(self.data["input_ids"].values())) if output is None else output.values()
        return self.as_sequences(packed.index_put((self._positions[slots],), values.to(packed.dtype)))

    def to_sequences(self, values: Tensor) -> Tensor:
        """The reverse of `live_outputs`, with 0 at the other positions."""
        packed = values.new_zeros((len(self.data["input_ids"].values()), *values.shape[1:]))
        return self.as_sequences(packed.index_put_((self._positions,), values))

    def to_responses(self, values: Tensor) -> Tensor:
        """The reverse of `at_live`, with 0 at the other tokens."""
        packed = values.new_zeros(len(self.data["responses"].values()))
        packed.index_put_((self._response_offsets[self.rows] + self.columns,), values)
        return batch_layout.nested(packed.split(self._response_offsets.diff().tolist()))

    def take_rows(self, model_output: dict[str, Tensor]) -> dict[RowId, dict[str, Tensor]]:
        """Moves a model's outputs at the live tokens to the host, for the rows that have any."""
        rows: dict[RowId, dict[str, Tensor]] = {}
        for name in list(model_output):
            for row, part in self.by_row_id(self.live_outputs(model_output.pop(name)).cpu()).items():
                rows.setdefault(row, {})[name] = part
        return rows

    def by_row_id(self, values: Tensor) -> dict[RowId, Tensor]:
        """Views of [N, ...], for the rows that have a live token."""
        return {row: part for row, part in zip(self.row_ids, self.split(values), strict=True) if len(part)}
