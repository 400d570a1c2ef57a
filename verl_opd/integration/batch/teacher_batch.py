"""What a row keeps of how each teacher reads it, and the batch that a teacher on a training engine is given."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.tensordict_utils import get_tensordict, nested_tensor_from_tensor_list

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.batch_layout import in_seat
from verl_opd.teachers.alignment.spans import Span, unflattened

_STUDENTS_MEDIA = "multi_modal_inputs"


def own_fields(spec: RunSpec, teachers: Iterable[int]) -> list[str]:
    """Where a row keeps what they read otherwise than the student, as far as that is needed after the rollout."""
    fields = set()
    for index in teachers:
        teacher, is_asked_again = spec.teachers[index], index in spec.chosen_id_teachers
        has_prompt = bool(teacher.keys_in_use) and (teacher.placement.on_engine or is_asked_again)
        has_media = spec.teacher_models[index].image_token_id is not None and (has_prompt or is_asked_again)
        names = [batch_layout.TEACHER_PROMPT] * has_prompt + [batch_layout.TEACHER_MEDIA] * has_media
        names += [batch_layout.TEACHER_RESPONSE, batch_layout.TEACHER_SPANS] * teacher.by_bytes
        fields |= {in_seat(name, teacher.seat) for name in names}
    return sorted(fields)


def fields_read_by(spec: RunSpec, teachers: Iterable[int]) -> list[str]:
    """All that these teachers on training engines read of a row."""
    verls = ["prompts", "responses", "input_ids", "loss_mask", "position_ids", _STUDENTS_MEDIA]
    return [*verls, *batch_layout.teacher_fields(spec.seats), *own_fields(spec, teachers)]


def spans_of(data: TensorDict, seat: int) -> list[list[Span]]:
    return [unflattened(row.tolist()) for row in data[in_seat(batch_layout.TEACHER_SPANS, seat)].unbind()]


def compared_tokens(data: TensorDict, seat: int) -> list[Tensor]:
    """For each row, a mask of the answer in the tokens of a teacher with another tokenizer."""
    answers = data[in_seat(batch_layout.TEACHER_RESPONSE, seat)].unbind()
    masks = [torch.zeros(len(answer), dtype=torch.bool) for answer in answers]
    for mask, spans in zip(masks, spans_of(data, seat), strict=True):
        for span in spans:
            mask[span.start : span.end] = True
    return masks


def teacher_batch(spec: RunSpec, index: int, data: TensorDict, rows: list[int], size: int) -> TensorDict:
    """What a teacher reads of `rows`, filled up to `size` with short rows that have no live token."""
    teacher, position_rows = spec.teachers[index], spec.teacher_models[index].position_rows

    def column(own: str, students: str, is_own: object) -> Any:
        name = in_seat(own, teacher.seat) if is_own else students
        values = data[name] if name in data else [{}] * len(data)
        return values.unbind() if isinstance(values, Tensor) else list(values)

    prompts = column(batch_layout.TEACHER_PROMPT, "prompts", teacher.keys_in_use)
    media = column(batch_layout.TEACHER_MEDIA, _STUDENTS_MEDIA, teacher.keys_in_use)
    responses = column(batch_layout.TEACHER_RESPONSE, "responses", teacher.by_bytes)
    masks = compared_tokens(data, teacher.seat) if teacher.by_bytes else data["loss_mask"].unbind()
    has_students_positions = not teacher.keys_in_use and position_rows == spec.student.position_rows
    students_positions = data["position_ids"].unbind()
    filler, fillers, ids = torch.zeros(1, dtype=torch.long), size - len(rows), batch_layout.row_ids(data)
    columns: dict[str, list[Tensor]] = {name: [] for name in ("input_ids", "responses", "loss_mask", "position_ids")}
    inputs = [dict(media[row] or {}) for row in rows] + [{} for _ in range(fillers)]
    for row, images in zip(rows + [-1] * fillers, inputs, strict=True):
        prompt, response, mask = (prompts[row], responses[row], masks[row]) if row >= 0 else (filler,) * 3
        tokens = torch.cat([prompt, response])
        as_text = torch.arange(len(tokens)).repeat(position_rows, 1).squeeze(0)
        is_unchanged = row >= 0 and has_students_positions
        columns["input_ids"].append(spec.vocabulary_of(index).readable(tokens))
        columns["responses"].append(response)
        columns["loss_mask"].append(mask.long())
        columns["position_ids"].append(students_positions[row] if is_unchanged else images.pop("position_ids", as_text))
    batch: dict[str, Any] = {name: nested_tensor_from_tensor_list(values) for name, values in columns.items()}
    return get_tensordict(
        batch | {batch_layout.ROW_ID: [ids[row] for row in rows] + [""] * fillers, _STUDENTS_MEDIA: inputs}
    )
