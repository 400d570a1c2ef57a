"""The prompts of teachers that read something else than the student, and the groups that their `prompt_fn` sees."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig
from torch import Tensor

from verl_opd.chat.template import ChatTemplate
from verl_opd.config.spec import RunSpec
from verl_opd.errors import first_line
from verl_opd.integration.rollout.vocabularies import load_processor, load_tokenizer
from verl_opd.teachers.images import Sight, parts_of
from verl_opd.teachers.prompts import Messages, text_before_answer
from verl_opd.teachers.reply import TeacherError
from verl_opd.teachers.transcripts import Exchange
from verl_opd.teachers.trials import ImageTrial
from verl_opd.training.reports import ADDED_MESSAGES

Answer = dict[str, Any]


@dataclass(frozen=True)
class Context:
    """What the student has read besides the row's messages."""

    tools: list[Any]
    exchanges: Sequence[Exchange] = (Exchange(),)  # of the output at hand


@dataclass(frozen=True)
class Prompt:
    """A teacher's."""

    ids: list[int]
    media: dict[str, Any]  # as verl's servers take them
    messages: Messages = field(default_factory=list)  # if it is not the student's
    inputs: dict[str, Tensor] = field(default_factory=dict)  # then also what its processor has made of the images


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
    def __init__(
        self,
        spec: RunSpec,
        config: DictConfig,
        students: ChatTemplate,
        processor: Any = None,
        dataset_class: Any = None,
    ) -> None:
        """`processor` is the student's."""
        self._spec, self.students = spec, students
        trusted = config.actor_rollout_ref.model.trust_remote_code
        self.tokenizers, self.templates, self.sights = [], [], []
        for teacher, summary in zip(spec.teachers, spec.teacher_models, strict=True):
            is_needed = teacher.prompt_spec.has_teacher_template or teacher.by_bytes
            self.tokenizers.append(load_tokenizer(teacher.model_path, trusted) if is_needed else None)
            its = processor if teacher.placement.is_student else None
            if summary.image_token_id is not None and not teacher.placement.is_student:
                its = load_processor(teacher.model_path, trusted)
            self.templates.append(teacher.prompt_spec.template(self.tokenizers[-1], students, its))
            self.sights.append(Sight(its, dataset_class, config.data))

    def image_trial(self, index: int) -> ImageTrial:
        return self.sights[index].trial()

    async def of(
        self, index: int, output: Any, row: dict[str, Any], siblings: Siblings, context: Context
    ) -> Prompt | None:
        """None if the row goes without this teacher. Raises TeacherError if its prompt cannot be made."""
        if not (keys := self._spec.teachers[index].keys_in_use):
            return Prompt(list(output.prompt_ids), students_media(output))
        media = dict(output.multi_modal_data or {})
        if len(media.pop("images", None) or ()) > len(parts_of(row.get("raw_prompt", ()))) or any(media.values()):
            raise TeacherError(
                f"An episode holds a video, a sound or a tool's image, which a prompt from {keys} cannot carry."
            )
        try:
            # A user's function may block, and so does reading an image.
            return await asyncio.to_thread(self._rendered, index, output, row, siblings, context)
        except Exception as error:
            raise TeacherError(
                f"No prompt could be made from {keys}: {type(error).__name__}: {first_line(error)}."
            ) from error

    def _rendered(
        self, index: int, output: Any, row: dict[str, Any], siblings: Siblings, context: Context
    ) -> Prompt | None:
        prompt_spec, template = self._spec.teachers[index].prompt_spec, self.templates[index]
        added = output.extra_fields.get(ADDED_MESSAGES, [])
        if (messages := prompt_spec.messages(row, added, siblings.others, siblings.own)) is None:
            return None
        text = text_before_answer(template, self.students, messages, context.tools, context.exchanges[0].given)
        if not parts_of(messages):
            return Prompt(prompt_spec.ids(self.tokenizers[index], template, text), {}, messages)
        seen = (sight := self.sights[index]).see(text, messages)
        return Prompt(
            seen.ids, {"image_data": seen.images, "mm_processor_kwargs": sight.options}, messages, seen.inputs
        )


def students_media(output: Any) -> dict[str, Any]:
    if not (data := output.multi_modal_data):
        return {}
    # verl 0.9.0 and the main of August 2026 have only the first.
    names = [name for name in ("mm_processor_kwargs", "mm_processor_output") if hasattr(output, name)]
    media = {f"{kind}_data": data.get(f"{kind}s") for kind in ("image", "video", "audio")}
    return media | {name: getattr(output, name) for name in names}
