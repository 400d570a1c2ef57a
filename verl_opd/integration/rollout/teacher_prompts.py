"""The prompts of teachers that read something else than the student, and the groups that their `prompt_fn` sees."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.tokens import Seam
from verl_opd.config.spec import RunSpec
from verl_opd.data.given_answers import Conversation
from verl_opd.errors import first_line
from verl_opd.integration.rollout.vocabularies import load_tokenizer
from verl_opd.teachers.prompts import text_before_answer
from verl_opd.teachers.reply import TeacherError
from verl_opd.training.reports import ADDED_MESSAGES

Answer = dict[str, Any]


@dataclass(frozen=True)
class Context:
    """What the student has read besides the row's messages."""

    tools: list[Any]
    given: tuple[Conversation, Seam] | None = None


@dataclass(frozen=True)
class Siblings:
    """What a `prompt_fn` sees of the answers to a prompt."""

    own: Answer | None = None  # None if it has no reward
    others: Sequence[Answer] = ()


class Groups:
    """The answers to each prompt. verl plays all episodes of a prompt in one worker, and starts them together."""

    def __init__(self) -> None:
        self._answers: dict[str, dict[int, asyncio.Future[Answer | None]]] = {}

    @contextmanager
    def playing(self, row: dict[str, Any]) -> Iterator[None]:
        group = self._answers.setdefault(row["uid"], {})
        this_answer = group[row["session_id"]] = asyncio.get_running_loop().create_future()
        try:
            yield
        finally:
            if not this_answer.done():  # it failed, or nobody asks for it
                this_answer.set_result(None)
            if all(answer.done() for answer in group.values()):
                self._answers.pop(row["uid"], None)

    async def others(self, row: dict[str, Any], this_answer: Answer | None) -> list[Answer]:
        """Waits for the rest of the group. Episodes that failed are left out."""
        group = self._answers[row["uid"]]
        group[row["session_id"]].set_result(this_answer)
        await asyncio.wait(group.values())
        return [
            answer for number in sorted(group) if number != row["session_id"] and (answer := group[number].result())
        ]


class TeacherPrompts:
    def __init__(self, spec: RunSpec, config: DictConfig, students: ChatTemplate) -> None:
        self._spec, self._students = spec, students
        trusted = config.actor_rollout_ref.model.trust_remote_code
        self._tokenizers = [
            load_tokenizer(teacher.model_path, trusted)
            if teacher.prompt_spec.has_teacher_template or teacher.by_bytes
            else None
            for teacher in spec.teachers
        ]
        pairs = zip(spec.teachers, self._tokenizers, strict=True)
        self._templates = [teacher.prompt_spec.template(tokenizer, students) for teacher, tokenizer in pairs]

    async def ids(
        self, index: int, output: Any, row: dict[str, Any], siblings: Siblings, context: Context
    ) -> list[int] | None:
        """None if the row goes without this teacher. Raises TeacherError if its prompt cannot be made."""
        if not (keys := self._spec.teachers[index].keys_in_use):
            return list(output.prompt_ids)
        if any((output.multi_modal_data or {}).values()):
            raise TeacherError(f"An episode holds an image, video or sound, which a prompt from {keys} cannot carry.")
        try:
            # A user's function may block.
            return await asyncio.to_thread(self._rendered, index, output, row, siblings, context)
        except Exception as error:
            raise TeacherError(
                f"No prompt could be made from {keys}: {type(error).__name__}: {first_line(error)}."
            ) from error

    def _rendered(
        self, index: int, output: Any, row: dict[str, Any], siblings: Siblings, context: Context
    ) -> list[int] | None:
        prompt_spec, template = self._spec.teachers[index].prompt_spec, self._templates[index]
        added = output.extra_fields.get(ADDED_MESSAGES, [])
        if (messages := prompt_spec.messages(row, added, siblings.others, siblings.own)) is None:
            return None
        text = text_before_answer(template, self._students, messages, context.tools, context.given)
        return prompt_spec.ids(self._tokenizers[index], template, text)
