"""The fields that a function can ask for by naming them as parameters."""

from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from verl_opd.objectives.needs import Input

ROW_SCOPE, BATCH_SCOPE = "row", "batch"
COLUMN = "row"  # the kind of every row_NAME
DISTRIBUTIONS = ("student_dist", "teacher_dist")
SCHEDULE = ("progress", "step")


class Extent(Enum):
    """What a field has one value for."""

    TOKEN = auto()
    ROW = auto()
    CALL = auto()


@dataclass(frozen=True)
class Field:
    kind: str  # its name without a suffix
    needs: tuple[Input, ...] = ()
    extent: Extent = Extent.TOKEN
    has_gradient: bool = False
    follows_the_token: bool = False  # whether it changes with the token that was sampled at that position
    by_teacher: bool = False  # whether a teacher's name may follow
    only_scope: str | None = None
    teacher: str | None = None
    column: str | None = None


_SCORES = Input.TEACHER_SCORES
FIELDS = {
    field.kind: field
    for field in (
        Field("log_prob", has_gradient=True, follows_the_token=True),
        Field("old_log_prob", (Input.OLD_LOG_PROBS,), follows_the_token=True),
        Field("teacher_log_prob", (_SCORES,), follows_the_token=True, by_teacher=True),
        Field("ref_log_prob", (Input.REFERENCE,), follows_the_token=True),
        Field("student_dist", (_SCORES, Input.STUDENT_TOP_K), has_gradient=True, by_teacher=True, only_scope=ROW_SCOPE),
        Field("teacher_dist", (_SCORES,), by_teacher=True, only_scope=ROW_SCOPE),
        Field("divergence", (_SCORES, Input.DIRECT_LOSS), has_gradient=True, by_teacher=True),
        Field("entropy", has_gradient=True),
        Field("teacher_entropy", (_SCORES, Input.TEACHER_ENTROPY), by_teacher=True),
        Field("reward_advantage", (Input.REWARDS,), follows_the_token=True),
        Field("advantage", (Input.ADVANTAGE,), follows_the_token=True, by_teacher=True),
        Field("mask"),
        Field("tokens", follows_the_token=True),
        Field("on_policy", extent=Extent.ROW),
        Field("reward", (Input.SCORED_ANSWERS,), Extent.ROW, follows_the_token=True),
        Field("group_rewards", (Input.SCORED_ANSWERS, Input.GROUPS), Extent.ROW, follows_the_token=True),
        Field("truncated", extent=Extent.ROW, follows_the_token=True),
        Field("group", (Input.GROUPS,), Extent.ROW, only_scope=BATCH_SCOPE),
        Field("progress", extent=Extent.CALL),
        Field("step", extent=Extent.CALL),
        Field("log", extent=Extent.CALL),
        Field("state", extent=Extent.CALL, only_scope=BATCH_SCOPE),
    )
}


def find_field(name: str) -> Field | None:
    """Any suffix is taken for a teacher's or a column's name."""
    if name in FIELDS:
        return FIELDS[name]
    if (column := name.removeprefix(f"{COLUMN}_")) not in (name, ""):
        return Field(COLUMN, extent=Extent.ROW, column=column)
    for field in FIELDS.values():
        if field.by_teacher and (teacher := name.removeprefix(f"{field.kind}_")) not in (name, ""):
            return replace(field, teacher=teacher, needs=tuple(dict.fromkeys((_SCORES, *field.needs))))
    return None


def zero_outside(mask: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` may have more dimensions than `mask`."""
    return values.masked_fill(~mask.reshape(*mask.shape, *[1] * (values.dim() - mask.dim())), 0)
