"""The fields that we add to verl's batch, and how a field with one value for each row is read."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile

import torch
from tensordict import NonTensorStack, TensorDict
from torch import Tensor

ROW_ID = "opd_row_id"  # [B] strings. Only in a rank's own copy of the batch, and never stored
HORIZON = "opd_horizon"  # [B], the most tokens of an answer. Only on a training prompt's way to its agent worker
PLACE = "opd_place"  # [B, 3]: the step, whether it validates, and the place among its prompts. Likewise
GIVEN = "opd_given"  # [B, 1], whether the answer is from the data. Only in training, and in a run that has any
# A row has these five, and a server's scores, once for each seat.
TEACHER = "opd_teacher"  # [B, 1], the index of the row's teacher, or NO_TEACHER
TEACHER_PROMPT = "opd_teacher_prompt"
TEACHER_RESPONSE = "opd_teacher_response"  # in its own tokens, if bytes are compared. Scores first come at those
TEACHER_SPANS = "opd_teacher_spans"  # the stretches of that which are compared, as `alignment.spans` flattens them
TEACHER_MEDIA = "opd_teacher_media"  # a dict: the images that it is shown, as its engine or its server takes them
# Comparable with a teacher's, which verl's own `old_log_probs` and `ref_log_prob` need not be.
OLD_SYMBOL_LOG_PROBS = "opd_old_symbol_log_probs"
REF_SYMBOL_LOG_PROBS = "opd_ref_symbol_log_probs"
OLD_ENTROPY = "opd_old_entropy"  # the reference pass overwrites verl's own `entropy`

NO_TEACHER = -1  # no key fits, a `prompt_fn` returned None, or none of the row's losses reads one


def in_seat(name: str, seat: int) -> str:
    """A field's or an output's name for one seat."""
    return f"{name}_seat{seat}" if seat else name


def teacher_fields(seats: range) -> list[str]:
    """What `teachers_by_seat` reads."""
    return [in_seat(TEACHER, seat) for seat in seats]


def all_in_seat(values: Mapping[str, Tensor], seat: int) -> dict[str, Tensor]:
    return {in_seat(name, seat): each for name, each in values.items()}


def nested(rows: Sequence[Tensor]) -> Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def row_values(data: TensorDict, field: str) -> list[int]:
    """A field with one number for each row, which TransferQueue may hand back nested."""
    values = data[field]
    return (values.values() if values.is_nested else values).flatten().tolist()


def row_ids(data: TensorDict) -> list[str]:
    return list(data.get(ROW_ID).tolist())


def unread_columns(data: TensorDict) -> list[str]:
    """The rows' Python objects, such as the data's own columns. verl copies them one by one for each micro-batch."""
    objects = (name for name, column in data.items() if isinstance(column, NonTensorStack))
    return [name for name in objects if name not in (ROW_ID, "multi_modal_inputs")]


def teachers_by_seat(data: TensorDict) -> list[list[int]]:
    """For each seat, each row's teacher. One seat of 0 in a run with no teachers."""
    fields = takewhile(data.__contains__, (in_seat(TEACHER, seat) for seat in count()))
    return [row_values(data, field) for field in fields] or [[0] * len(data)]


def is_given(data: TensorDict) -> Tensor:
    """[B], on the CPU."""
    return torch.tensor(row_values(data, GIVEN) if GIVEN in data else [0] * len(data)).bool()
