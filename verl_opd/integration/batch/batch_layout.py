"""The one module that knows how verl lays out a batch: field names, nested or padded, and the one-token shift.

B is the number of rows and R the longest response. A "live" token is a response token that the loss mask keeps; the
N live tokens are numbered row by row. The model's output for a token sits one position before that token.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from verl_opd.core.log_probs import ABSENT, NO_ID, bound_impossible
from verl_opd.core.symbols import SymbolScores

# Fields that we add. Those of a teacher have one entry for each response token.
ROW = "opd_row"  # [B, 1], the row's place in this rank's share of the batch
TEACHER = "opd_teacher"  # [B, 1], the index of the row's teacher, or NO_TEACHER
GIVEN = "opd_given"  # [B, 1], whether the answer is from the data. Only in training, and in a run that has any
TEACHER_PROMPT = "opd_teacher_prompt"
TEACHER_RESPONSE = "opd_teacher_response"  # in its own tokens, if bytes are compared. Scores first come at those
TEACHER_ENTROPY = "opd_teacher_entropy"
TEACHER_SCORES = {field.name: f"opd_teacher_{field.name}" for field in fields(SymbolScores) if field.name != "entropy"}
# Comparable with a teacher's, which verl's own `old_log_probs` and `ref_log_prob` need not be.
OLD_SYMBOL_LOG_PROBS = "opd_old_symbol_log_probs"
REF_SYMBOL_LOG_PROBS = "opd_ref_symbol_log_probs"

NO_TEACHER = -1  # its teacher's `prompt_fn` returned None, or none of its losses reads one


def nested(rows: Sequence[Tensor]) -> Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def teacher_fields(scores: SymbolScores) -> dict[str, Tensor]:
    values = {field: getattr(scores, name) for name, field in TEACHER_SCORES.items()}
    values |= {} if scores.entropy is None else {TEACHER_ENTROPY: scores.entropy}
    return {field: value.float() if value.is_floating_point() else value.int() for field, value in values.items()}


def unscored_fields(topk: int) -> dict[str, Tensor]:
    """For a row that has no scores yet, or no live token: every row of a batch must have every field.

    NaN, so that using them by mistake stops the run.
    """
    nan = torch.full((1,), torch.nan)
    return teacher_fields(SymbolScores(torch.full((1, topk), NO_ID), nan.repeat(1, topk), nan, nan, nan, nan))


def _fields_without_teacher(length: int, topk: int) -> dict[str, Tensor]:
    """For a row that learns without one. Nothing counts them, but they are read with the other rows'."""
    zeros, shape = torch.zeros(length), (length, topk)
    scores = SymbolScores(torch.full(shape, NO_ID), torch.full(shape, ABSENT), zeros, zeros, zeros + ABSENT, zeros)
    return teacher_fields(scores) | {TEACHER_ENTROPY: zeros}


class ResponseIndex:
    def __init__(self, data: TensorDict) -> None:
        self.data = data
        self._offsets = data["input_ids"].offsets()
        self.response_lengths = data["responses"].offsets().diff()
        mask = data["loss_mask"]
        self.live = (pad_sequence(mask.unbind(), batch_first=True) if mask.is_nested else mask).bool()  # [B, R]
        places: Tensor = self.live.nonzero()
        self.rows, self.columns = places[:, 0], places[:, 1]  # [N]
        self._positions = (self._offsets[1:] - self.response_lengths - 1)[self.rows] + self.columns
        self._replaced: dict[str, Tensor] = {}

    @cached_property
    def taught(self) -> Tensor:
        """[B, R], the live tokens of the rows that have a teacher."""
        return self.live & has_teacher(self.data).to(self.live.device)[:, None]

    @cached_property
    def own_rows(self) -> Tensor:
        """[B], whether the student wrote the answer."""
        return ~is_given(self.data).to(self.live.device) if GIVEN in self.data else self.live.new_ones(len(self.live))

    @cached_property
    def own(self) -> Tensor:
        """[B, R], the live tokens of those rows."""
        return self.live & self.own_rows[:, None]

    def slots(self) -> Tensor:
        """For each position of the packed sequences, the number of the live token that it predicts, or -1."""
        slots = torch.full_like(self.data["input_ids"].values(), -1)
        slots[self._positions] = torch.arange(len(self._positions), device=slots.device)
        return slots

    def as_sequences(self, packed: Tensor) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(packed, self._offsets)

    def at_live(self, field: str) -> Tensor:
        """[N, ...] of a field with an entry for each response token. Nothing is read at other positions."""
        if field in self._replaced:
            return self._replaced[field]
        values = self.data[field]
        if values.is_nested:
            return values.values()[values.offsets()[self.rows] + self.columns]
        return values[self.rows, self.columns]

    def teacher_scores(self, slots: Tensor) -> SymbolScores:
        values = {name: self.at_live(field)[slots] for name, field in TEACHER_SCORES.items()}
        return SymbolScores(**values | {"ids": values["ids"].long()})

    def replace_teacher_scores(self, slots: Tensor, scores: SymbolScores) -> None:
        """For whatever reads them through this layout. The batch keeps its own for the next update."""
        for name in ("log_probs", "tail", "sampled"):
            values = self.at_live(field := TEACHER_SCORES[name])
            self._replaced[field] = values.index_put((slots,), getattr(scores, name).to(values.dtype))

    def teacher_log_probs(self) -> Tensor:
        """[B, R], of the answers' own tokens."""
        return bound_impossible(self.padded(TEACHER_SCORES["sampled"]))

    def padded(self, field: str) -> Tensor:
        """[B, R, ...] of such a field, with 0 wherever a token is not live."""
        return self._spread(self.at_live(field))

    def from_sequences(self, output: Tensor) -> Tensor:
        """The same for a model's output, which has an entry for each position of prompt and response."""
        return self._spread(self.live_outputs(output))

    def live_outputs(self, output: Tensor) -> Tensor:
        """[N, ...] of a model's output."""
        return output.values()[self._positions]

    def with_outputs_at(self, output: Tensor | None, slots: Tensor, values: Tensor) -> Tensor:
        """A model's output, or else zeros, with `values` at the live tokens numbered `slots`."""
        packed = values.new_zeros(len(self.data["input_ids"].values())) if output is None else output.values()
        return self.as_sequences(packed.index_put((self._positions[slots],), values.to(packed.dtype)))

    def to_sequences(self, padded: Tensor) -> Tensor:
        """The reverse of `from_sequences`."""
        packed = padded.new_zeros((len(self.data["input_ids"].values()), *padded.shape[2:]))
        return self.as_sequences(packed.index_put((self._positions,), padded[self.rows, self.columns]))

    def by_row(self, padded: Tensor) -> dict[int, Tensor]:
        """Each row's response positions, on the CPU, by its `ROW`."""
        rows = zip(self.data[ROW].flatten().tolist(), padded.cpu(), self.response_lengths.tolist(), strict=True)
        return {row: values[:length].clone() for row, values, length in rows}

    def responses_by_row(self, output: Tensor) -> dict[int, Tensor]:
        """`by_row` of a model's output, which is never padded on the way."""
        rows = zip(row_values(self.data, ROW), output.cpu().unbind(), self.response_lengths.tolist(), strict=True)
        return {row: values[-length - 1 : -1].clone() for row, values, length in rows}

    def split_live(self, live_values: Tensor) -> dict[int, Tensor]:
        """Views of [N, ...], one for each row, by its `ROW`."""
        return dict(zip(row_values(self.data, ROW), live_values.split(self.live.sum(dim=1).tolist()), strict=True))

    def _spread(self, live_values: Tensor) -> Tensor:
        padded = live_values.new_zeros((*self.live.shape, *live_values.shape[1:]))
        return padded.index_put((self.rows, self.columns), live_values)


def row_values(data: TensorDict, field: str) -> list[int]:
    """A field with one number for each row, which TransferQueue may hand back nested."""
    values = data[field]
    return (values.values() if values.is_nested else values).flatten().tolist()


def has_teacher(data: TensorDict) -> Tensor:
    """[B], on the CPU. True in a run with no teachers."""
    teachers = row_values(data, TEACHER) if TEACHER in data else [0] * len(data)
    return torch.tensor([teacher != NO_TEACHER for teacher in teachers])


def is_given(data: TensorDict) -> Tensor:
    """[B], on the CPU."""
    return torch.tensor(row_values(data, GIVEN) if GIVEN in data else [0] * len(data)).bool()


def retokenized(data: TensorDict, position_rows: int) -> TensorDict:
    """The rows in the tokens of a teacher with another tokenizer, as far as `teacher_batch` reads them."""
    responses = data[TEACHER_RESPONSE]
    positions = torch.zeros(len(data), position_rows, 1, dtype=torch.long).squeeze(1)
    fields = {TEACHER_PROMPT: data[TEACHER_PROMPT], "responses": responses, "loss_mask": torch.ones_like(responses)}
    return TensorDict(fields | {"position_ids": positions}, batch_size=[len(data)])


def teacher_batch(
    data: TensorDict, rows: list[int], size: int, own_prompts: bool, readable: Callable[[Tensor], Tensor]
) -> TensorDict:
    """What a teacher reads of `rows`, filled up to `size` with short rows that have no live token."""
    from verl.trainer.ppo.padding_utils import build_padding_position_ids
    from verl.utils.tensordict_utils import get_tensordict, nested_tensor_from_tensor_list

    names = (TEACHER_PROMPT if own_prompts else "prompts", "responses", "loss_mask", "position_ids")
    prompts, responses, masks, positions = (data[name].unbind() for name in names)
    images = list(data["multi_modal_inputs"]) if "multi_modal_inputs" in data else [{}] * len(data)
    filler = torch.zeros(1, dtype=torch.long)
    columns: dict[str, list[Any]] = {name: [] for name in ("input_ids", "responses", "loss_mask", "position_ids")}
    for row in rows + [-1] * (size - len(rows)):
        prompt, response, mask = (prompts[row], responses[row], masks[row]) if row >= 0 else (filler,) * 3
        ids = torch.cat([prompt, response])
        columns["input_ids"].append(readable(ids))
        columns["responses"].append(response)
        columns["loss_mask"].append(mask)
        unchanged = row >= 0 and not own_prompts
        columns["position_ids"].append(
            positions[row] if unchanged else build_padding_position_ids(positions[0], torch.ones_like(ids))
        )
    batch: dict[str, Any] = {name: nested_tensor_from_tensor_list(values) for name, values in columns.items()}
    batch[ROW] = torch.tensor(rows + [-1] * (size - len(rows)))[:, None]
    batch["multi_modal_inputs"] = [images[row] for row in rows] + [{}] * (size - len(rows))
    return get_tensordict(batch)


def merged_teacher_fields(
    data: TensorDict, scored: dict[str, dict[int, Tensor]], topk: int, with_entropy: bool
) -> dict[str, Tensor]:
    """Whole fields, from the rows that local teachers have `scored` and the rows that came with a server's scores."""
    merged, blanks = {}, unscored_fields(topk)
    if with_entropy:
        blanks[TEACHER_ENTROPY] = torch.full((1,), torch.nan)
    masks = zip(data["loss_mask"].unbind(), has_teacher(data).tolist(), strict=True)
    untaught = {
        row: _fields_without_teacher(len(mask), topk) for row, (mask, has) in enumerate(masks) if not has and mask.any()
    }
    for field, blank in blanks.items():
        arrived = data[field].unbind() if field in data else [blank] * len(data)
        made = scored.pop(field, {}) | {row: its[field] for row, its in untaught.items()}
        merged[field] = nested([made.get(row, arrived[row]) for row in range(len(data))])
    return merged
