"""An episode's teachers: which they are, what each reads, and the scores of those on servers, as fields of its rows."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.score_fields import unscored_fields
from verl_opd.integration.rollout.server_teachers import ServerTeachers
from verl_opd.integration.rollout.teacher_answers import TeacherAnswers
from verl_opd.integration.rollout.teacher_prompts import Context, Siblings, TeacherPrompts


class EpisodeTeachers:
    """A teacher goes by its index in the run's list of them."""

    def __init__(
        self, spec: RunSpec, prompts: TeacherPrompts, answers: TeacherAnswers, servers: ServerTeachers
    ) -> None:
        self._spec, self._prompts, self._answers, self._servers = spec, prompts, answers, servers

    def of_row(self, row: Mapping[str, Any], validate: bool) -> list[int]:
        """The guards refuse the same, but cannot see every row of a custom data set."""
        spec, cell = self._spec, row.get(self._spec.teacher_key)
        value = str(cell.item() if hasattr(cell, "item") else cell)  # type: ignore[union-attr]
        fitting = [index for index, teacher in enumerate(spec.teachers) if teacher.fits(value)]
        where = f"the key {value!r}, which a row has in the column {spec.teacher_key}"
        if not self._have_weight(fitting):
            raise UserError(f"No teacher with a weight has {where}. Add one.")
        for teacher in () if validate else spec.teachers:
            if not teacher.fits(value) and (need := spec.objective.need_naming(teacher)):
                raise UserError(
                    f"The teacher {teacher.name} lacks {where}, and {need.by} needs it. Set its key to '*'."
                )
        return fitting

    def _have_weight(self, teachers: Sequence[int]) -> bool:
        return any(self._spec.teachers[index].weight for index in teachers)

    async def fields(
        self, teachers: Sequence[int], output: Any, row: dict[str, Any], siblings: Siblings, context: Context
    ) -> dict[str, Tensor] | None:
        """None if a `prompt_fn` leaves the row no teacher with a weight. Raises TeacherError if any of them fails."""
        made = [await self._prompts.ids(index, output, row, siblings, context) for index in teachers]
        prompts = {index: ids for index, ids in zip(teachers, made, strict=True) if ids is not None}
        if not self._have_weight([*prompts]):
            return None
        answers = await self._answers.ids({index: len(ids) for index, ids in prompts.items()}, output)
        fields = self._routing_fields(prompts, answers)
        served = [index for index in prompts if not self._spec.teachers[index].placement.in_trainer]
        asked = served if any(output.response_mask) else []
        requests = (self._servers.fields(index, prompts[index], answers[index], output) for index in asked)
        for index, reply in zip(asked, await asyncio.gather(*requests, return_exceptions=True), strict=True):
            if isinstance(reply, BaseException):
                raise reply
            fields |= batch_layout.all_in_seat(reply, self._spec.teachers[index].seat)
        return fields

    def unscored_fields(self, teachers: Sequence[int]) -> dict[str, Tensor]:
        return self._routing_fields({index: [] for index in teachers}, {})

    def _routing_fields(self, prompts: Mapping[int, list[int]], answers: Mapping[int, list[int]]) -> dict[str, Tensor]:
        """Every row of a batch must have every field, whichever teachers it goes to."""
        fields: dict[str, Tensor] = {}
        for seat in self._spec.seats:
            seated = self._spec.seated(seat)
            index = next((index for index in prompts if index in seated), batch_layout.NO_TEACHER)
            of_seat = {batch_layout.TEACHER: torch.tensor([index])}
            if any(teacher.placement.in_trainer and teacher.prompt_spec.keys_in_use for teacher in seated.values()):
                of_seat[batch_layout.TEACHER_PROMPT] = torch.tensor(prompts.get(index) or [0])
            if any(teacher.by_bytes for teacher in seated.values()):
                retokenized = answers.get(index) if index in seated and seated[index].by_bytes else None
                of_seat[batch_layout.TEACHER_RESPONSE] = torch.tensor(retokenized or [0])
            if not all(teacher.placement.in_trainer for teacher in seated.values()):
                of_seat |= unscored_fields(self._spec.objective.topk)
            fields |= batch_layout.all_in_seat(of_seat, seat)
        return fields
