"""The prompts of teachers that read something else than the student, and the groups that their `prompt_fn` sees."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.spec import RunSpec
from verl_opd.errors import first_line
from verl_opd.integration.rollout.reports import ADDED_MESSAGES
from verl_opd.integration.vocabularies import load_tokenizer
from verl_opd.teachers.reply import TeacherError

Answer = dict[str, Any]


class Groups:
    """The answers to each prompt. verl plays all episodes of a prompt in one worker, and starts them together."""

    def __init__(self) -> None:
        self._answers: dict[str, dict[int, asyncio.Future[Answer | None]]] = {}

    @contextmanager
    def playing(self, row: dict[str, Any]) -> Iterator[None]:
        group = self._answers.setdefault(row["uid"], {})
        own = group[row["session_id"]] = asyncio.get_running_loop().create_future()
        try:
            yield
        finally:
            if not own.done():  # it failed, or nobody asks for it
                own.set_result(None)
            if all(answer.done() for answer in group.values()):
                self._answers.pop(row["uid"], None)

    async def others(self, row: dict[str, Any], own: Answer | None) -> list[Answer]:
        """Waits for the rest of the group. Episodes that failed are left out."""
        group = self._answers[row["uid"]]
        group[row["session_id"]].set_result(own)
        await asyncio.wait(group.values())
        return [
            answer for number in sorted(group) if number != row["session_id"] and (answer := group[number].result())
        ]


class TeacherPrompts:
    def __init__(self, spec: RunSpec, config: DictConfig, students_tokenizer: Any, tools: list[Any]) -> None:
        self._spec = spec
        self._students_options: Any = OmegaConf.to_container(config.data.apply_chat_template_kwargs, resolve=True)
        self._tools = [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in tools]
        trusted = config.actor_rollout_ref.model.trust_remote_code
        self._students = students_tokenizer
        self._tokenizers = [
            load_tokenizer(teacher.model_path, trusted)
            if teacher.reading.has_own_template or teacher.by_bytes
            else None
            for teacher in spec.teachers
        ]

    async def ids(self, index: int, output: Any, row: dict[str, Any], group: list[Answer]) -> list[int] | None:
        """None if the row has no teacher. Raises TeacherError if its prompt cannot be made."""
        if not (keys := self._spec.teachers[index].keys_in_use):
            return list(output.prompt_ids)
        if any((output.multi_modal_data or {}).values()):
            raise TeacherError(f"An episode holds an image, video or sound, which a prompt from {keys} cannot carry.")
        try:
            added = output.extra_fields.get(ADDED_MESSAGES, [])
            return await asyncio.to_thread(self._rendered, index, row, added, group)  # a user's function may block
        except Exception as error:
            raise TeacherError(
                f"No prompt could be made from {keys}: {type(error).__name__}: {first_line(error)}."
            ) from error

    def _rendered(self, index: int, row: dict[str, Any], added: list[Any], group: list[Answer]) -> list[int] | None:
        reading, tokenizers = self._spec.teachers[index].reading, (self._tokenizers[index], self._students)
        if (messages := reading.messages(row, added, group)) is None:
            return None
        text = reading.text(reading.renderer(*tokenizers), messages, self._students_options, self._tools)
        return reading.ids(*tokenizers, text)
