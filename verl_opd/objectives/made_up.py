"""The made-up batch on which a function is tried."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from verl_opd.objectives.fields import FIELDS, zero_outside

# The rows differ in every way, so that no statistic of the batch is that of a row.
_LENGTHS = (16, 5, 40, 9, 26)
_SCALES = (1.0, 0.125, 0.5, 3.0, 2.0)
_REWARDS = (1.0, -0.75, 0.25, 0.0, -2.0)
_ON_POLICY = (True, True, True, False, True)
# Sums of such multiples are exact in any order, so padding cannot round one across a threshold.
_GRAIN = 2**-14


@dataclass(frozen=True)
class MadeUpBatch:
    tensors: dict[str, Tensor]  # by field; `mask` is always among them
    progress: float = 0.0

    @property
    def mask(self) -> Tensor:
        return self.tensors["mask"]

    def fields(self) -> dict[str, Any]:
        """Each call gives new leaves for the gradients."""
        leaves = {name: each.detach().requires_grad_(FIELDS[name].has_gradient) for name, each in self.tensors.items()}
        return leaves | {"progress": self.progress}

    def part(self, rows: slice, width: int | None = None) -> "MadeUpBatch":
        index = rows, slice(width)
        return replace(self, tensors={name: each[index[: each.dim()]] for name, each in self.tensors.items()})

    def rows(self, *, padded: bool = False) -> list["MadeUpBatch"]:
        """Each as a batch of its own."""
        ends = (self.mask * torch.arange(1, self.mask.shape[1] + 1)).amax(dim=1).tolist()
        return [self.part(slice(row, row + 1), None if padded else end) for row, end in enumerate(ends)]

    def repeated(self, copies: int) -> "MadeUpBatch":
        return replace(self, tensors={name: torch.cat([each] * copies) for name, each in self.tensors.items()})


def made_up_batch(
    names: tuple[str, ...], symbols: int, vocab_size: int, lengths: tuple[int, ...] = _LENGTHS
) -> MadeUpBatch:
    """The named fields, for up to five rows. Those of more than 20 tokens have masked ones among them."""
    generator, rows = torch.Generator().manual_seed(0), len(lengths)
    places, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = (places < ends) & ~((ends > 20) & (places >= 10) & (places < 13))
    scales, rewards = torch.tensor(_SCALES[:rows])[:, None], torch.tensor(_REWARDS[:rows])[:, None].expand(mask.shape)

    def positive() -> Tensor:
        return (scales * torch.empty(mask.shape).exponential_(generator=generator) / _GRAIN).ceil() * _GRAIN

    log_q, log_p = -positive(), -positive()
    any_tokens = torch.randint(vocab_size, mask.shape, generator=generator)
    per_token = {
        "log_prob": log_q,
        "old_log_prob": log_q - (positive() / 8 / _GRAIN).ceil() * _GRAIN,
        "teacher_log_prob": log_p,
        "ref_log_prob": -positive(),
        "divergence": positive(),
        "entropy": positive(),
        "teacher_entropy": positive(),
        "reward_advantage": rewards,
        "advantage": rewards + log_p - log_q,
        "tokens": any_tokens.where(any_tokens % 3 == 0, any_tokens % 8),  # some recur, within rows and across them
        "mask": mask,
    }
    for name in sorted({"student_dist", "teacher_dist"} & set(names)):
        logits = torch.randn(*mask.shape, symbols, generator=generator)
        per_token[name] = (logits / scales[..., None].sqrt() * 2).log_softmax(dim=-1)
    tensors = {name: zero_outside(mask, each) for name, each in per_token.items() if name in (*names, "mask")}
    return MadeUpBatch(tensors | {"on_policy": torch.tensor(_ON_POLICY[:rows])})
