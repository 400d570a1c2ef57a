"""The batch that a local teacher reads."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.padding_utils import build_padding_position_ids
from verl.utils.tensordict_utils import get_tensordict, nested_tensor_from_tensor_list

from verl_opd.integration.batch.batch_layout import ROW_ID, TEACHER_PROMPT, TEACHER_RESPONSE, in_seat, row_ids


def retokenized(data: TensorDict, position_rows: int, seat: int) -> TensorDict:
    """The rows in the tokens of a teacher with another tokenizer, as far as `teacher_batch` reads them."""
    prompts, responses = in_seat(TEACHER_PROMPT, seat), data[in_seat(TEACHER_RESPONSE, seat)]
    positions = torch.zeros(len(data), position_rows, 1, dtype=torch.long).squeeze(1)
    fields = {prompts: data[prompts], "responses": responses, "loss_mask": torch.ones_like(responses)}
    return get_tensordict(fields | {"position_ids": positions, ROW_ID: row_ids(data)})


def teacher_batch(
    data: TensorDict, rows: list[int], size: int, teacher_prompts: str | None, readable: Callable[[Tensor], Tensor]
) -> TensorDict:
    """What a teacher reads of `rows`, filled up to `size` with short rows that have no live token.

    `teacher_prompts` is the field with its own prompts, if it has any.
    """
    names = (teacher_prompts or "prompts", "responses", "loss_mask", "position_ids")
    prompts, responses, masks, positions = (data[name].unbind() for name in names)
    images = list(data["multi_modal_inputs"]) if "multi_modal_inputs" in data else [{}] * len(data)
    filler, fillers, ids = torch.zeros(1, dtype=torch.long), size - len(rows), row_ids(data)
    columns: dict[str, list[Tensor]] = {name: [] for name in ("input_ids", "responses", "loss_mask", "position_ids")}
    for row in rows + [-1] * fillers:
        prompt, response, mask = (prompts[row], responses[row], masks[row]) if row >= 0 else (filler,) * 3
        tokens = torch.cat([prompt, response])
        columns["input_ids"].append(readable(tokens))
        columns["responses"].append(response)
        columns["loss_mask"].append(mask)
        unchanged = row >= 0 and not teacher_prompts
        columns["position_ids"].append(
            positions[row] if unchanged else build_padding_position_ids(positions[0], torch.ones_like(tokens))
        )
    batch: dict[str, Any] = {name: nested_tensor_from_tensor_list(values) for name, values in columns.items()}
    batch[ROW_ID] = [ids[row] for row in rows] + [""] * fillers
    batch["multi_modal_inputs"] = [images[row] for row in rows] + [{}] * fillers
    return get_tensordict(batch)
