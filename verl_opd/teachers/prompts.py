"""What a teacher reads before the student's answer: its messages, and their tokens in its template."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from verl_opd.user_functions import load_function

Messages = list[dict[str, Any]]
SUCCESSFUL_SIBLING = "successful_sibling"
_KEYS = {"has_own_template": "chat_template", "has_own_tokens": "alignment"}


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
class Reading:
    """How a teacher's prompt differs from the student's. The fields are the teacher's keys, in the order applied."""

    prompt_key: str | None = None
    system_prompt: str | None = None
    prompt_fn: str | None = None
    has_own_template: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    has_own_tokens: bool = False

    @property
    def keys_in_use(self) -> list[str]:
        """Empty if it reads the student's very tokens."""
        return [_KEYS.get(key, key) for key, value in vars(self).items() if value]

    def load_prompt_fn(self) -> Any:
        return successful_sibling if self.prompt_fn == SUCCESSFUL_SIBLING else load_function(str(self.prompt_fn))

    def messages(
        self, row: Mapping[str, Any], added: Sequence[dict[str, Any]] = (), group: Sequence[dict[str, Any]] = ()
    ) -> Messages | None:
        """`added` is what an agent loop put after the row's prompt. None leaves the row without a teacher."""
        prompt = row[self.prompt_key or "raw_prompt"]
        messages = [*([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt), *added]
        if self.system_prompt:
            others = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": self.system_prompt}, *others]
        if not self.prompt_fn:
            return messages
        # Copies, since the other answers of the group share them.
        result = self.load_prompt_fn()(*map(copy.deepcopy, (messages, dict(row), list(group))))
        is_chat = isinstance(result, list) and result and all(_is_message(message) for message in result)
        if not (is_chat or result is None):
            raise TypeError(f"it returned {result!r:.80}, which is neither None nor a list of {{role, content}} dicts")
        return result

    def messages_without_group(self, row: Mapping[str, Any]) -> Messages:
        """For a teacher that answers by itself. With no group, a `prompt_fn` may have nothing to add."""
        return self.messages(row) or replace(self, prompt_fn=None).messages(row) or []

    def renderer(self, teachers_tokenizer: Any, students_tokenizer: Any) -> Any:
        return teachers_tokenizer if self.has_own_template else students_tokenizer

    def ids(self, teachers_tokenizer: Any, students_tokenizer: Any, text: str) -> list[int]:
        if self.has_own_template or not self.has_own_tokens:
            return token_ids(self.renderer(teachers_tokenizer, students_tokenizer), text)
        # The student's template has begun the text as the student's tokenizer does, and the teacher needs its own way.
        start = teachers_tokenizer.bos_token_id
        ids = token_ids(teachers_tokenizer, text.removeprefix(students_tokenizer.bos_token or ""))
        return [start, *ids] if teachers_tokenizer.encode("a")[:1] == [start] else ids

    def text(self, tokenizer: Any, messages: Messages, students: Mapping[str, Any], tools: Sequence[Any] = ()) -> str:
        """`students` holds the options of the student's template, which may be a template itself."""
        options = {name: students[name] for name in students if not (self.has_own_template and name == "chat_template")}
        fixed = {"tools": list(tools) or None, "add_generation_prompt": True, "tokenize": False}
        return str(tokenizer.apply_chat_template(messages, **fixed | options | self.chat_template_kwargs))


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and {"role", "content"} <= message.keys()


def token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))
