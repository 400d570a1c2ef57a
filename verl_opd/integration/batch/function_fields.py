"""How a function's fields of one row, and the results of a function of the whole batch, travel with the rows."""

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout
from verl_opd.objectives.slots import NamedFunction


def stored_field(name: str) -> str:
    """[B, width] in TransferQueue, and only if a function names it."""
    return f"opd_field_{name}"


def stored_result(function: NamedFunction) -> str:
    """It has an entry for each response token."""
    return f"opd_{function.slot.key.split('.')[1]}"


def field_of_rows(data: TensorDict, name: str) -> Tensor:
    """[B], or for `group_rewards` [B, n]."""
    if name == "on_policy":
        return ~batch_layout.is_given(data)
    stored = data[stored_field(name)]
    values: Tensor = (stored.values() if stored.is_nested else stored).reshape(len(data), -1)
    return values if name == "group_rewards" else values[:, 0]


def applied_rows(function: NamedFunction, spec: RunSpec, data: TensorDict) -> Tensor:
    """[B] on the CPU: the rows that have all of its fields."""
    names = {index: teacher.name for index, teacher in enumerate(spec.teachers)}
    seated = zip(*batch_layout.teachers_by_seat(data), strict=True)
    teachers = ([names[index] for index in indices if index in names] for indices in seated)
    return torch.tensor(list(map(function.is_applied, teachers, batch_layout.is_given(data).tolist())))
