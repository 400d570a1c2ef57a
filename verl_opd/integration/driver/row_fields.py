"""The fields that hold one value for a row, such as its reward and the data's columns."""

from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from transfer_queue import KVBatchMeta

from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.function_fields import stored_field
from verl_opd.objectives.columns import as_number
from verl_opd.objectives.fields import Field

_SOURCES = {"reward": "rm_scores", "group_rewards": "rm_scores", "truncated": "extra_fields"}


def _named(spec: RunSpec) -> dict[str, Field]:
    fields = (named for function in spec.objective.functions for named in function.fields.items())
    return {name: field for name, field in fields if field.column or name in _SOURCES}


def sources(spec: RunSpec) -> list[str]:
    """What `row_fields` reads besides `uid` and the marks of given answers."""
    return [field.column or _SOURCES[name] for name, field in _named(spec).items()]


def row_fields(data: TensorDict, batch: KVBatchMeta, spec: RunSpec) -> dict[str, Tensor]:
    """As they are stored. A row that fills the batch up has the columns of another, and no token that counts."""
    fields = {}
    for name, field in _named(spec).items():
        if field.column:
            values = _column(data, field.column)
        elif name == "truncated":
            values = torch.tensor([bool(extra["truncated"]) for extra in data["extra_fields"]])
        else:
            values = _rewards(data) if name == "reward" else _group_rewards(data, batch, spec.batching.training_samples)
        fields[stored_field(name)] = values.reshape(len(batch), -1)
    return fields


def _column(data: TensorDict, column: str) -> Tensor:
    stored: Any = data.get(column, None)
    cells = [None] if stored is None else stored.unbind() if isinstance(stored, Tensor) else stored.tolist()
    numbers = list(map(as_number, cells))
    if None in numbers:  # the guards see only the first rows of a custom data set
        raise UserError(
            f"The field row_{column} needs a finite number or a boolean in the column {column}, but a row has "
            f"{cells[numbers.index(None)]!r:.60}. Correct the data."
        )
    return torch.tensor(numbers)


def _rewards(data: TensorDict) -> Tensor:
    return torch.stack([row.sum() for row in data["rm_scores"].unbind()]).float()


def _group_rewards(data: TensorDict, batch: KVBatchMeta, samples: int) -> Tensor:
    """Keys are <uid>_<episode>_<output>. All outputs of an episode have its reward, and a failed one has no row."""
    uids, rewards, is_given = data.get("uid").tolist(), _rewards(data).tolist(), batch_layout.is_given(data).tolist()
    by_uid: dict[str, dict[int, float]] = defaultdict(dict)
    for row, (key, tag) in enumerate(zip(batch.keys, batch.tags, strict=True)):
        if not (is_given[row] or tag.get("is_padding")):
            by_uid[uids[row]][int(key.rsplit("_", 2)[1])] = rewards[row]
    width = max([samples, *(1 + max(group) for group in by_uid.values())])  # verl lets a row choose its own n
    return torch.tensor([[by_uid[uid].get(episode, torch.nan) for episode in range(width)] for uid in uids])


def rewards_are_tied(data: TensorDict) -> bool:
    """Whether the answers to each prompt have one reward."""
    pairs = set(zip(data.get("uid").tolist(), _rewards(data).tolist(), strict=True))
    return len(pairs) == len(dict(pairs))
