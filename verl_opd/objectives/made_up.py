"""The made-up batch on which a function is tried."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from verl_opd.objectives.fields import DISTRIBUTIONS, Extent, Field, zero_outside

# The rows differ in every way, so that no statistic of the batch is that of a row.
_LENGTHS = (16, 5, 40, 9, 26)
_SCALES = (1.0, 0.125, 0.5, 3.0, 2.0)
_ADVANTAGES = (1.0, -0.75, 0.25, 0.0, -2.0)
_ON_POLICY = (True, True, True, False, True)
_TRUNCATED = (False, False, True, False, False)
_GROUPS = (0, 0, 1, 1, 2)
_REWARDS = (1.0, 0.0, 0.0, 0.0, 1.0)
_GROUP_REWARDS = ((1.0, 0.0), (0.0, 0.0), (1.0, math.nan))
_COLUMN = (0.5, 1.0, 0.25, 2.0, 0.75)
# Sums of such multiples are exact in any order, so padding cannot round one across a threshold.
_GRAIN = 2**-14


@dataclass(frozen=True)
class RunFacts:
    """What the made-up batch takes over from the real run."""

    group_size: int = 4
    steps: int = 1000
    columns: Mapping[str, Sequence[float]] = field(default_factory=dict)  # some values of each
    steps_done: int = 0
    state: bytes | None = None  # of a resumed function


@dataclass(frozen=True)
class MadeUpBatch:
    named: Mapping[str, Field]
    tensors: dict[str, Tensor]  # by field; `mask` is always among them
    progress: float = 0.0
    step: int = 1

    @property
    def mask(self) -> Tensor:
        return self.tensors["mask"]

    def fields(self) -> dict[str, Any]:
        """Each call gives new leaves for the gradients."""
        trained = {name for name, each in self.named.items() if each.has_gradient}
        leaves = {name: each.detach().requires_grad_(name in trained) for name, each in self.tensors.items()}
        return leaves | {"progress": self.progress, "step": self.step}

    def part(self, rows: slice, width: int | None = None) -> "MadeUpBatch":
        of_rows = {name for name, each in self.named.items() if each.extent is Extent.ROW}
        parts = {name: each[rows] if name in of_rows else each[rows, :width] for name, each in self.tensors.items()}
        return replace(self, tensors=parts)

    def with_every_answer_wrong(self) -> "MadeUpBatch":
        rewards = self.tensors.keys() & {"reward", "group_rewards"}
        return replace(self, tensors=self.tensors | {name: torch.zeros_like(self.tensors[name]) for name in rewards})

    def rows(self, *, padded: bool = False) -> list["MadeUpBatch"]:
        """Each as a batch of its own."""
        ends = (self.mask * torch.arange(1, self.mask.shape[1] + 1)).amax(dim=1).tolist()
        return [self.part(slice(row, row + 1), None if padded else end) for row, end in enumerate(ends)]

    def repeated(self, copies: int) -> "MadeUpBatch":
        return replace(self, tensors={name: torch.cat([each] * copies) for name, each in self.tensors.items()})


def made_up_batch(
    named: Mapping[str, Field], symbols: int, vocab_size: int, run: RunFacts, lengths: tuple[int, ...] = _LENGTHS
) -> MadeUpBatch:
    """The named fields, for up to five rows. Those of more than 20 tokens have masked ones among them."""
    generator, rows = torch.Generator().manual_seed(0), len(lengths)
    places, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = (places < ends) & ~((ends > 20) & (places >= 10) & (places < 13))
    scales, rewards = torch.tensor(_SCALES[:rows])[:, None], torch.tensor(_ADVANTAGES[:rows])[:, None]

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
        "reward_advantage": rewards.expand(mask.shape),
        "advantage": rewards + log_p - log_q,
        "tokens": any_tokens.where(any_tokens % 3 == 0, any_tokens % 8),  # some recur, within rows and across them
        "mask": mask,
    }
    for name, each in sorted(named.items()):
        if each.kind in DISTRIBUTIONS:
            logits = torch.randn(*mask.shape, symbols, generator=generator)
            per_token[name] = (logits / scales[..., None].sqrt() * 2).log_softmax(dim=-1)
        elif each.teacher:  # of the same sign, and unlike any other teacher's
            per_token[name] = per_token[each.kind].sign() * positive()
    tensors = {name: zero_outside(mask, each) for name, each in per_token.items() if name in (*named, "mask")}
    per_row = {name: _of_rows(each, run)[:rows] for name, each in named.items() if each.extent is Extent.ROW}
    return MadeUpBatch(named, tensors | per_row)


def _of_rows(named: Field, run: RunFacts) -> Tensor:
    if named.column:
        return torch.tensor(list(run.columns.get(named.column, _COLUMN)) * len(_LENGTHS))
    if named.kind == "group_rewards":
        return torch.tensor(_GROUP_REWARDS).repeat(1, run.group_size)[list(_GROUPS), : run.group_size]
    values = {"on_policy": _ON_POLICY, "truncated": _TRUNCATED, "group": _GROUPS, "reward": _REWARDS}
    return torch.tensor(values[named.kind])
