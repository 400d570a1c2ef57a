"""Lays a step's batch out for a function of the whole batch, and its result out for the ranks."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.function_fields import applied_rows, field_of_rows, stored_field, stored_result
from verl_opd.objectives.fields import Extent
from verl_opd.objectives.slots import NamedFunction
from verl_opd.training.scores import RowId

# Of one row: each field at its live tokens, with `mask`.
RowFields = Mapping[str, Tensor]


def input_fields(spec: RunSpec) -> list[str]:
    named = (name for function in spec.objective.batch_functions for name in function.fields)
    own = batch_layout.teacher_fields(spec.seats)
    return ["uid", "prompts", "responses", "loss_mask", batch_layout.GIVEN, *own, *map(stored_field, set(named))]


def results(
    data: TensorDict,
    keys: Sequence[RowId],
    from_ranks: Mapping[RowId, RowFields],
    spec: RunSpec,
    call: Callable[[NamedFunction, dict[str, Tensor]], Tensor],
) -> TensorDict:
    """The fields to store. A function sees only the rows in which a token counts, so never one that fills the batch."""
    live, fields = [mask.bool() for mask in data["loss_mask"].unbind()], {}
    for function in spec.objective.batch_functions:
        applied = applied_rows(function, spec, data).nonzero()[:, 0].tolist()
        counted = [row for row in applied if keys[row] in from_ranks and from_ranks[keys[row]]["mask"].any()]
        column = [torch.zeros(len(mask)) for mask in live]
        if counted:
            rows, inputs = _of_rows(function, data, counted)
            inputs |= _of_tokens(function, [from_ranks[keys[row]] for row in rows], [live[row] for row in rows])
            for row, values in zip(rows, call(function, inputs), strict=True):
                column[row].copy_(values[: len(live[row])])
        fields[stored_result(function)] = batch_layout.nested(column)
    return TensorDict(fields, batch_size=len(keys))


def _of_rows(function: NamedFunction, data: TensorDict, rows: list[int]) -> tuple[list[int], dict[str, Tensor]]:
    """The rows in an order that follows from their content alone, group by group, and their fields [B, ...]."""
    names = [name for name, field in function.fields.items() if field.extent is Extent.ROW and name != "group"]
    fields = {name: field_of_rows(data, name) for name in names}
    parts = [data["prompts"].unbind(), data["responses"].unbind(), *fields.values()]
    uids, by_uid = data.get("uid").tolist(), defaultdict[str, list[tuple[list[bytes], int]]](list)
    for row in rows:
        by_uid[uids[row]].append(([part[row].numpy().tobytes() for part in parts], row))

    def contents(group: list[Any]) -> list[list[bytes]]:
        return [content for content, _ in group]

    groups = sorted(map(sorted, by_uid.values()), key=contents)
    numbers, ordered = zip(*((number, row) for number, group in enumerate(groups) for _, row in group), strict=True)
    inputs = {name: values[list(ordered)] for name, values in fields.items()}
    return list(ordered), inputs | {"group": torch.tensor(numbers)}


def _of_tokens(function: NamedFunction, rows: list[RowFields], live: list[Tensor]) -> dict[str, Tensor]:
    """[B, R] each."""
    names = {"mask", *(name for name, field in function.fields.items() if field.extent is Extent.TOKEN)}
    is_live = torch.nn.utils.rnn.pad_sequence(live, batch_first=True)
    flat = ((name, torch.cat([row[name] for row in rows])) for name in names)
    return {name: values.new_zeros(is_live.shape).masked_scatter_(is_live, values) for name, values in flat}
