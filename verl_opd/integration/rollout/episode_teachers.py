"""An episode's teachers: which they are, what each reads, and the scores of those on servers, as fields of its rows."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker

from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.score_fields import unscored_fields
from verl_opd.integration.batch.teacher_batch import own_fields
from verl_opd.integration.rollout.server_teachers import ServerTeachers
from verl_opd.integration.rollout.teacher_answers import Read, TeacherAnswers
from verl_opd.integration.rollout.teacher_prompts import Context, Prompt, Siblings, TeacherPrompts
from verl_opd.teachers.alignment.spans import flattened

_NOTHING = Prompt([], {}), Read([])


class EpisodeTeachers:
    """A teacher goes by its index in the run's list of them."""

    def __init__(
        self, spec: RunSpec, prompts: TeacherPrompts, answers: TeacherAnswers, servers: ServerTeachers
    ) -> None:
        self._spec, self._prompts, self._answers, self._servers = spec, prompts, answers, servers
        self._own_fields = [own_fields(spec, [index]) for index in range(len(spec.teachers))]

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
    ) -> dict[str, Any] | None:
        """None if a `prompt_fn` leaves the row no teacher with a weight. Raises TeacherError if any of them fails."""
        made = [await self._prompts.of(index, output, row, siblings, context) for index in teachers]
        prompts = {index: prompt for index, prompt in zip(teachers, made, strict=True) if prompt}
        if not self._have_weight([*prompts]):
            return None
        answers = await self._answers.of(prompts, output, context)
        fields = self._routing_fields({index: (prompts[index], answers[index]) for index in prompts})
        served = [index for index in prompts if not self._spec.teachers[index].placement.on_engine]
        asked = served if any(output.response_mask) else []
        requests = (
            self._servers.fields(index, prompts[index].ids, answers[index].ids, prompts[index].media) for index in asked
        )
        for index, reply in zip(asked, await asyncio.gather(*requests, return_exceptions=True), strict=True):
            if isinstance(reply, BaseException):
                raise reply
            fields |= batch_layout.all_in_seat(reply, self._spec.teachers[index].seat)
        return fields

    def unscored_fields(self, teachers: Sequence[int]) -> dict[str, Any]:
        return self._routing_fields(dict.fromkeys(teachers, _NOTHING))

    def _routing_fields(self, readings: Mapping[int, tuple[Prompt, Read]]) -> dict[str, Any]:
        """Every row of a batch must have every field, whichever teachers it goes to."""
        fields: dict[str, Any] = {}
        for seat in self._spec.seats:
            seated = self._spec.seated(seat)
            index = next((index for index in readings if index in seated), batch_layout.NO_TEACHER)
            of_seat = {batch_layout.TEACHER: torch.tensor([index])}
            if not all(teacher.placement.on_engine for teacher in seated.values()):
                of_seat |= unscored_fields(self._spec.objective.topk)
            fields |= batch_layout.all_in_seat(of_seat, seat)
            own = self._own_fields[index] if index in seated else []
            for name, value_of in self._sources(index).items():
                field = batch_layout.in_seat(name, seat)
                if any(field in self._own_fields[each] for each in seated):
                    fields[field] = value_of(*(readings[index] if field in own else _NOTHING))
        return fields

    def _sources(self, index: int) -> dict[str, Callable[[Prompt, Read], Any]]:
        return {
            batch_layout.TEACHER_PROMPT: lambda prompt, _: torch.tensor(prompt.ids or [0]),
            batch_layout.TEACHER_RESPONSE: lambda _, answer: torch.tensor(answer.ids or [0]),
            batch_layout.TEACHER_SPANS: lambda _, answer: torch.tensor(flattened(answer.spans)),
            batch_layout.TEACHER_MEDIA: partial(self._media, index),
        }

    def _media(self, index: int, prompt: Prompt, answer: Read) -> dict[str, Any]:
        if not (prompt.media and self._spec.teachers[index].placement.on_engine):
            return prompt.media
        # verl finds the positions in a method of its agent worker, which reads nothing of that but the processor.
        owner = SimpleNamespace(processor=self._prompts.sights[index].processor)
        ids, inputs = torch.tensor([prompt.ids + answer.ids]), dict(prompt.inputs)
        positions = AgentLoopWorker._compute_position_ids(owner, ids, torch.ones_like(ids), inputs)[0]
        return inputs | {"position_ids": positions}
