"""A teacher's scores as fields of verl's, in which a server's travel with their row and a model's leave its head."""

from collections.abc import Mapping
from dataclasses import fields

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.core.log_probs import NO_ID
from verl_opd.core.symbols import SymbolScores
from verl_opd.integration.batch.batch_layout import in_seat
from verl_opd.training.scores import compact

SCORE_FIELDS = {field.name: f"opd_teacher_{field.name}" for field in fields(SymbolScores)}
# At the live tokens: the student's top k before the batch's first update, and a server's scores of those.
STUDENTS_TOP = "opd_students_top"
_CHOSEN_FIELDS = {name: f"opd_chosen_{name}" for name in ("log_probs", "tail", "sampled", "stop", "peak")}


def as_fields(scores: SymbolScores) -> dict[str, Tensor]:
    return {SCORE_FIELDS[name]: values for name, values in vars(compact(scores)).items() if values is not None}


def from_fields(values: Mapping[str, Tensor]) -> SymbolScores:
    return SymbolScores(**{name: values[field] for name, field in SCORE_FIELDS.items() if field in values})


def is_score_field(name: str) -> bool:
    return name.startswith((*SCORE_FIELDS.values(), *_CHOSEN_FIELDS.values(), STUDENTS_TOP))


def unscored_fields(topk: int) -> dict[str, Tensor]:
    """For a row that no server has scored: TransferQueue wants every field of every row of a batch.

    They never enter the table of scores. NaN, so that using them by mistake stops the run.
    """
    nan = torch.full((1,), torch.nan)
    return as_fields(SymbolScores(torch.full((1, topk), NO_ID), nan.repeat(1, topk), nan, nan, nan, nan))


def served_scores(data: TensorDict, rows: list[int], seat: int) -> list[SymbolScores]:
    """Of rows that a server has scored, at every token of the answer as that server read it."""
    stored = {field: in_seat(field, seat) for field in SCORE_FIELDS.values()}
    columns = {field: data[name].unbind() for field, name in stored.items() if rows and name in data}
    return [from_fields({field: column[row] for field, column in columns.items()}) for row in rows]


def chosen_fields(scores: SymbolScores | None, topk: int) -> dict[str, Tensor]:
    """With None, for a row that no server was asked about."""
    scores = scores or from_fields(unscored_fields(topk))
    return {field: getattr(scores, name) for name, field in _CHOSEN_FIELDS.items()}


def chosen_scores(data: TensorDict, rows: list[int], seat: int) -> list[SymbolScores]:
    fields = {"ids": STUDENTS_TOP} | {name: in_seat(field, seat) for name, field in _CHOSEN_FIELDS.items()}
    columns = {name: data[field].unbind() for name, field in fields.items() if rows}
    return [SymbolScores(**{name: column[row] for name, column in columns.items()}) for row in rows]
