"""The second request to a teacher's server, for the student's top k. The rows are in verl's queue by then."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transfer_queue as tq
from torch import Tensor
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.score_fields import STUDENTS_TOP, chosen_fields
from verl_opd.integration.batch.teacher_batch import own_fields
from verl_opd.integration.rollout.server_teachers import ServerTeachers
from verl_opd.teachers.reply import TeacherError
from verl_opd.training.scores import RowId

_MASKS = ("loss_mask", "response_mask")


class ChosenIds:
    def __init__(self, spec: RunSpec, servers: ServerTeachers, note_failure: Callable[[TeacherError], object]) -> None:
        self._spec, self._servers, self._note_failure = spec, servers, note_failure
        self._seats = sorted({spec.teachers[index].seat for index in spec.chosen_id_teachers})

    async def score_stored(self, keys: list[RowId], partition: str) -> None:
        names = ["prompts", "responses", *_MASKS, STUDENTS_TOP, *batch_layout.teacher_fields(self._spec.seats)]
        names += own_fields(self._spec, self._spec.chosen_id_teachers)

        async def score(key: RowId) -> None:
            row = await tq.async_kv_batch_get(keys=[key], partition_id=partition, select_fields=names)
            fields = await self.fields({name: row[name][0] for name in names})
            await tq.async_kv_batch_put(keys=[key], partition_id=partition, fields=list_of_dict_to_tensordict([fields]))

        await asyncio.gather(*map(score, keys))

    async def fields(self, row: Mapping[str, Any]) -> dict[str, Tensor]:
        """Those to add to the row. It is masked if one of its servers fails."""
        fields: dict[str, Tensor] = {}
        replies = await asyncio.gather(*(self._ask(row, seat) for seat in self._seats), return_exceptions=True)
        for seat, reply in zip(self._seats, replies, strict=True):
            if isinstance(reply, TeacherError):
                if _MASKS[0] not in fields:
                    self._note_failure(reply)
                fields |= {name: torch.zeros_like(row[name]) for name in _MASKS}
                reply = None
            elif isinstance(reply, BaseException):
                raise reply
            fields |= batch_layout.all_in_seat(chosen_fields(reply, self._spec.objective.topk), seat)
        return fields

    async def _ask(self, row: Mapping[str, Any], seat: int) -> Any:
        def of_seat(name: str) -> Any:
            return row.get(batch_layout.in_seat(name, seat))

        index, is_live = int(of_seat(batch_layout.TEACHER)), row["loss_mask"].bool()
        if index not in self._spec.chosen_id_teachers or not is_live.any():
            return None
        prompt = of_seat(batch_layout.TEACHER_PROMPT) if self._spec.teachers[index].keys_in_use else row["prompts"]
        media = dict(of_seat(batch_layout.TEACHER_MEDIA) or {})
        return await self._servers.at_symbols(index, prompt, row["responses"], is_live, row[STUDENTS_TOP].long(), media)
