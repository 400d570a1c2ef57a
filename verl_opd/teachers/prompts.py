"""What a teacher reads before the student's answer: its messages, and their tokens in its template."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.thoughts import open_thinking
from verl_opd.chat.tokens import Seam, rendering_of
from verl_opd.chat.turns import CannotCarry, Rendering, prompt_text
from verl_opd.data.given_answers import Conversation, is_begun, read_prompt
from verl_opd.teachers.images import parts_from, parts_of, with_images
from verl_opd.user_functions import load_function

Messages = list[dict[str, Any]]
SUCCESSFUL_SIBLING = "successful_sibling"
_KEYS = {
    "has_teacher_template": "chat_template",
    "has_teacher_tokens": "alignment",
    "hides_images": "images_key",
    "has_teacher_processor": "model_path",
}


def successful_sibling(messages: Messages, row: Mapping[str, Any], group: list[dict[str, Any]]) -> Messages | None:
    """The prompt, followed by the group's best other answer if that earned 1 or more. As in SDPO, arXiv:2601.20802."""
    best = max(group, key=lambda answer: answer["reward"], default=None)
    if best is None or best["reward"] < 1:
        return None
    hint = f"\n\nHere is a correct answer:\n\n{best['text']}\n\nNow answer the question yourself."
    *earlier, last = messages
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": hint.lstrip()}]
    addition = hint if isinstance(last["content"], str) else [{"type": "text", "text": hint}]
    return [*earlier, last | {"content": last["content"] + addition}]


@dataclass(frozen=True)
class TeacherPromptSpec:
    """How a teacher's prompt differs from the student's. The fields are the teacher's keys, in the order applied."""

    prompt_key: str | None = None
    images_key: str | None = None
    hides_images: bool = False
    system_prompt: str | None = None
    prompt_fn: str | None = None
    has_teacher_template: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    has_teacher_tokens: bool = False
    has_teacher_processor: bool = False  # it makes other tokens or tensors of an image than the student's does

    @property
    def keys_in_use(self) -> list[str]:
        """Empty if it reads the student's very tokens."""
        return [_KEYS.get(key, key) for key, value in vars(self).items() if value]

    def load_prompt_fn(self) -> Any:
        return successful_sibling if self.prompt_fn == SUCCESSFUL_SIBLING else load_function(str(self.prompt_fn))

    @property
    def reads_answer(self) -> bool:
        return bool(self.prompt_fn) and "answer" in inspect.signature(self.load_prompt_fn()).parameters

    def messages(
        self,
        row: Mapping[str, Any],
        added: Sequence[dict[str, Any]] = (),
        group: Sequence[dict[str, Any]] = (),
        answer: Mapping[str, Any] | None = None,
    ) -> Messages | None:
        """`added` is what an agent loop put after the row's prompt. None leaves the row without this teacher.

        There is no `answer` where it has no reward.
        """
        others = {"row": dict(row), "group": list(group), "answer": answer}
        prompt, students = row[self.prompt_key or "raw_prompt"], row.get("raw_prompt", [])
        messages = read_prompt([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        shown = parts_of(students)
        images = [] if self.hides_images else parts_from(row.get(self.images_key)) if self.images_key else shown
        if (shown or images) and (self.prompt_key or self.images_key or self.hides_images):
            messages = with_images(messages, images)
        if not is_begun(students) or added:
            return self._changed([*messages, *added], others)
        # The answer goes on from the student's first words, so those come last whatever else the teacher reads.
        changed = self._changed(messages[:-1] if is_begun(messages) else messages, others)
        return changed and [*changed, *read_prompt(students[-1:])]

    def _changed(self, messages: Messages, others: dict[str, Any]) -> Messages | None:
        if self.system_prompt:
            turns = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": self.system_prompt}, *turns]
        if not self.prompt_fn:
            return messages
        # Copies, since the other answers of the group share them.
        function, inputs = self.load_prompt_fn(), copy.deepcopy({"messages": messages} | others)
        if not self.reads_answer:
            result = function(inputs["messages"], inputs["row"], inputs["group"])
        elif inputs["answer"] is not None:
            result = function(**{name: inputs[name] for name in inputs.keys() & inspect.signature(function).parameters})
        else:
            return None
        is_chat = isinstance(result, list) and result and all(_is_message(message) for message in result)
        if not (is_chat or result is None):
            raise TypeError(f"it returned {result!r:.80}, which is neither None nor a list of {{role, content}} dicts")
        return result and read_prompt(result)

    def messages_without_group(self, row: Mapping[str, Any]) -> Messages:
        """For a teacher that answers by itself. With no group, a `prompt_fn` may have nothing to add."""
        return self.messages(row) or replace(self, prompt_fn=None).messages(row) or []

    def template(self, teachers_tokenizer: Any, students: ChatTemplate, processor: Any = None) -> ChatTemplate:
        if not self.has_teacher_template:
            return ChatTemplate(students.tokenizer, students.options | self.chat_template_kwargs)
        options = {name: value for name, value in students.options.items() if name != "chat_template"}
        return ChatTemplate(teachers_tokenizer, options | self.chat_template_kwargs, processor)

    def ids(self, teachers_tokenizer: Any, template: ChatTemplate, text: str) -> list[int]:
        """`template` is the one that has written the text."""
        if self.has_teacher_template or not self.has_teacher_tokens:
            return template.encode(text)
        # The student's template has begun the text as the student's tokenizer does, and the teacher needs its own way.
        start, text = teachers_tokenizer.bos_token_id, text.removeprefix(template.tokenizer.bos_token or "")
        ids = list(teachers_tokenizer.encode(text, add_special_tokens=False))
        return [start, *ids] if teachers_tokenizer.encode("a")[:1] == [start] else ids


def text_before_answer(
    template: ChatTemplate,
    students: ChatTemplate,
    messages: Messages,
    tools: Sequence[Any] = (),
    given: tuple[Conversation, Seam] | None = None,
    after_turn: int | None = None,
) -> str:
    """What a teacher reads in its `template`, up to where the student's tokens begin.

    With `after_turn`, only what follows the words of that earlier message of the assistant's.
    """
    conversation, seam = given or (None, Seam())
    if conversation and not (seam.follows_prompt or is_begun(messages)):
        rendering, first = rendering_of(template, replace(conversation, prompt=messages, tools=list(tools)))
        text = rendering.text[0 if after_turn is None else rendering.turn(after_turn).end : rendering.turn(first).start]
        if seam.opening and not open_thinking(text):
            text += seam.opening
        elif open_thinking(text) and not (seam.opening or seam.sets_thought):
            text += f"\n{template.dialect.tags[1]}\n\n"
    elif after_turn is None:
        text = prompt_text(template, messages, tools)
    elif is_begun(messages):
        raise CannotCarry("has no prompt for a turn of the assistant that follows another")
    else:
        rendering = Rendering(template, messages, tools)
        text = rendering.text[rendering.turn(after_turn).end :]
    if not (students.dialect.answer_header or is_begun(messages)):
        text += template.dialect.answer_header  # such as gpt-oss's channel, which this student does not write
    return text.removesuffix(seam.overlap)


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and {"role", "content"} <= message.keys()):
        return False
    # `+=` on the parts of a prompt with images adds a text letter by letter.
    return not isinstance(message["content"], list) or all(isinstance(part, dict) for part in message["content"])
