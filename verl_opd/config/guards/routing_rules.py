"""Says which teachers each row gets, and refuses a row that lacks one which the objective needs."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import LOSS, Caution, Findings, Note, Refusal
from verl_opd.config.routing import EVERY_ROW
from verl_opd.config.teachers import DEFAULT_NAME, Teacher
from verl_opd.config.wording import counted, override
from verl_opd.objectives.fields import DISTRIBUTIONS

_TRAINING = "data.train_files"
_MOST_NAMED = 5


def route_values(table: Any, config: DictConfig, teachers: Sequence[Teacher]) -> list[str] | None:
    """Each row's value that chooses its teachers. None if a teacher needs the column, and it is missing."""
    column = config.distillation.teacher_key
    if all(teacher.key == EVERY_ROW for teacher in teachers):
        return [EVERY_ROW] * len(table)
    return list(map(str, table[column])) if column in table.column_names else None


def teachers_can_be_told_apart(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        if teacher.name == DEFAULT_NAME and teacher.key == DEFAULT_NAME:
            yield Refusal(
                f"There are {len(facts.teachers)} teachers, but {teacher.setting('key')} is not set. Set it to the "
                f"value of the column {config.distillation.teacher_key} that this teacher is for, or for every row to "
                f"'{EVERY_ROW}'."
            )


def some_teacher_has_a_weight(config: DictConfig, facts: Facts) -> Findings:
    if facts.teachers and not any(teacher.weight for teacher in facts.teachers):
        key = facts.teachers[0].setting("weight")
        yield Refusal(f"{key}=0 only lends that teacher's fields, and no teacher has a weight. Set {key}=1.")


def every_row_has_its_teachers(config: DictConfig, facts: Facts) -> Findings:
    teachers, column = facts.teachers, config.distillation.teacher_key
    for key, table in facts.tables.items() if teachers else ():
        if key != _TRAINING and config.data.val_files == config.data.train_files:
            continue
        if (values := route_values(table, config, teachers)) is None:
            yield Refusal(
                f"{key} has no column distillation.teacher_key={column}. "
                f"Set it to one of {', '.join(table.column_names)}."
            )
            continue
        counts = Counter(values)
        fitting = {value: tuple(each for each in teachers if each.fits(value)) for value in sorted(counts)}
        untaught = [value for value, some in fitting.items() if not any(each.weight for each in some)]
        if untaught and any(teacher.weight for teacher in teachers):
            lenders = " with a weight above 0" if fitting[untaught[0]] else ""
            yield Refusal(
                f"{key} has prompts with {column}={', '.join(untaught[:_MOST_NAMED])}, and no teacher{lenders} has "
                f"that key. Add one with {override('+distillation.teacher_models.NAME.key', untaught[0])} and its "
                "model_path."
            )
        for teacher in teachers:
            yield from _has_its_prompts(teacher, key, table, values)
        if key == _TRAINING and len(teachers) > 1:
            yield Note("rows", _rows_by_teachers(teachers, counts))
            yield from _named_teachers_fit(facts, counts)


def _has_its_prompts(teacher: Teacher, key: str, table: Any, values: list[str]) -> Findings:
    if not (column := teacher.prompt_spec.prompt_key):
        return
    rows = zip(values, table[column] if column in table.column_names else [None] * len(table), strict=True)
    if lacking := sum(
        teacher.fits(value) and not (prompt and isinstance(prompt, str | list)) for value, prompt in rows
    ):
        yield Refusal(
            f"{teacher.setting('prompt_key')}={column}, but {lacking} rows of {key} have no text or "
            f"chat in that column. Fill it in (`verl-opd prepare --keep {shlex.quote(column)}`), "
            "or set the key to null."
        )


def _rows_by_teachers(teachers: Sequence[Teacher], counts: Counter[str]) -> str:
    by_names = Counter[str]()
    for value, count in counts.items():
        by_names[" and ".join(teacher.name for teacher in teachers if teacher.fits(value))] += count
    parts = [f"{count:,} with {names}" for names, count in sorted(by_names.items())]
    parts += [f"none with {teacher.name}" for teacher in teachers if not any(map(teacher.fits, counts))]
    return f"of {counted(counts.total(), 'training prompt')}: {'; '.join(parts)}"


def _named_teachers_fit(facts: Facts, counts: Counter[str]) -> Findings:
    for teacher in facts.teachers:
        need = facts.objective.need_naming(teacher)
        if need and (lacking := sum(count for value, count in counts.items() if not teacher.fits(value))):
            yield Refusal(
                f"{need.by} needs the teacher {teacher.name} on every row, and its key {teacher.key} leaves out "
                f"{lacking:,} of {_TRAINING}. Set {override(teacher.setting('key'), EVERY_ROW)}, or {need.instead}."
            )


def teachers_can_share_a_row(config: DictConfig, facts: Facts) -> Findings:
    objective, weighted = facts.objective, [teacher for teacher in facts.teachers if teacher.weight]
    pairs = ((one, other) for place, one in enumerate(weighted) for other in weighted[place + 1 :])
    if not (pair := next(((one, other) for one, other in pairs if one.fits(other.key) or other.fits(one.key)), None)):
        return
    sharing = f"{pair[0].name} and {pair[1].name} teach the same rows"
    for function in objective.functions:
        for name in (name for name in DISTRIBUTIONS if name in function.fields):
            yield Refusal(
                f"{function} reads {name}, but {sharing}, each on its own top k. Read {name}_{pair[0].name} instead."
            )
    if objective.registered_loss:
        yield Refusal(
            f"{LOSS}.loss_mode={objective.loss_mode} from verl's registry takes one teacher for a row, but {sharing}. "
            "Write it as a divergence, or give each teacher a key of its own."
        )


def lenders_are_read(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        if not (teacher.weight or facts.objective.need_naming(teacher)):
            yield Caution(
                f"With {teacher.setting('weight')}=0 that teacher is run only for its metrics, since no function reads "
                f"a field such as teacher_log_prob_{teacher.name}."
            )


RULES = (
    teachers_can_be_told_apart,
    some_teacher_has_a_weight,
    every_row_has_its_teachers,
    teachers_can_share_a_row,
    lenders_are_read,
)
