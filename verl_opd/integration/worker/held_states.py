"""A teacher's last hidden states and its head, between its pass and the update.

The states are a batch's largest tensors by far. They stay out of verl's batch, which is copied whenever it is split.
"""

from dataclasses import dataclass, field

from torch import Tensor

from verl_opd.integration.batch.batch_layout import ResponseIndex


@dataclass
class HeldStates:
    head_weight: Tensor  # on the device
    by_row: dict[int, Tensor] = field(default_factory=dict)  # of each row's live tokens, on the CPU

    def add(self, layout: ResponseIndex, hidden: Tensor) -> None:
        """`hidden` is the output of a pass over one micro-batch."""
        self.by_row |= layout.split_live(layout.live_outputs(hidden).cpu())

    def at(self, layout: ResponseIndex, slots: Tensor) -> Tensor:
        """[n, H] on the device, for live tokens of this teacher's rows."""
        hidden = self.head_weight.new_empty((len(layout.rows), self.head_weight.shape[1]))
        for row, place in layout.split_live(hidden).items():
            if row in self.by_row:
                place.copy_(self.by_row[row])
        return hidden[slots]
