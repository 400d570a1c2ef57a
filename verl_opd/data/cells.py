"""Reads the cells of one record that hold messages or tools, and cleans their text."""

import re
from collections.abc import Sequence
from typing import Any

from verl_opd.data.json_file import WrittenNumber
from verl_opd.data.messages import BadConversation, Message, read_messages, read_tools, unread_keys
from verl_opd.data.notes import Notes
from verl_opd.data.values import is_empty, parsed, plain, text_of
from verl_opd.errors import UserError

# Where the objects differ in their keys, `datasets` writes each as JSON text.
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*'?\{\s*["'](\w+)["']\s*:""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|function_call)["']""", re.I)


class Cells:
    def __init__(self, where: str, notes: Notes) -> None:
        self._where, self._notes = where, notes

    def text(self, value: Any) -> str:
        return text_of(value, self._where, self._notes)

    def prompt(self, value: Any) -> list[Message]:
        """Not trimmed yet, since the white space counts where a response continues the last message."""
        value = self._unwrapped(value, "prompt")
        if isinstance(value, dict) and not _is_message(value):
            raise UserError(
                f"{self._where}: the prompt is an object ({value!s:.60}), not text or a list of messages. Choose "
                'another column with --prompt. If pandas wrote the file, write it with orient="records".'
            )
        return self._messages(value, "user")

    def response(self, value: Any, prompt: Sequence[Message]) -> list[Message]:
        value = self._unwrapped(value, "response")
        if isinstance(value, list) and not all(isinstance(turn, dict) for turn in value):
            raise UserError(
                f"{self._where}: the response has several parts ({value!s:.60}), and is no list of messages. "
                "Write it as one text, or choose another column with --response."
            )
        return self._messages(value, "assistant", prompt)

    def system(self, value: Any) -> list[Message]:
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(value, list | dict) and not _is_message(first):
            value = {"role": "system", "content": value}
        return [message for message in trimmed(self._messages(value, "system")) if message["content"]]

    def history(self, value: Any) -> list[Message]:
        """Alpaca's pairs of a question and its answer, or messages."""
        value = parsed(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
        if is_empty(value):
            return []
        if isinstance(value, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
            roles = ("user", "assistant")
            value = [{"role": role, "content": text} for pair in value for role, text in zip(roles, pair, strict=True)]
        if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
            self._notes.add("value(s) of the column history are no list of turns, and are left out", self._where)
            return []
        return trimmed(self._messages(value, "user"))

    def tools(self, value: Any) -> list[dict[str, Any]]:
        # Only where pandas printed them: JSON text has nulls of its own, which `read_tools` keeps.
        if isinstance(value, str) and (start := _LIST_OF_OBJECTS.match(value)) and "'" in start[0]:
            value = parsed(value)
        return read_tools(plain(value))

    def _unwrapped(self, value: Any, what: str) -> Any:
        """The list, where a table holds it as text. JSON of another kind is a text like any other."""
        if not isinstance(value, str) or not (start := _LIST_OF_OBJECTS.match(value)):
            return _decoded_items(value)
        has_speaker, starts_as_message = _SPEAKER.search(value), start[1] in ("role", "content", "from", "value")
        is_sure = (has_speaker and starts_as_message) or (what == "prompt" and start[1] in ("role", "content"))
        turns = _decoded_items(parsed(value)) if is_sure or has_speaker else None
        if isinstance(turns, list) and (is_sure or _is_message(turns[0])):
            return turns
        if is_sure:
            raise BadConversation(f"starts like a list of messages, but is not valid JSON (in the {what})")
        return value

    def _messages(self, value: Any, role: str, earlier: Sequence[Message] = ()) -> list[Message]:
        if not isinstance(value, list | dict):
            text = text_of(value, self._where, self._notes, trim=False)
            return [{"role": role, "content": text}] if text.strip() else []
        turns = [_plain_turn(turn) for turn in (value if isinstance(value, list) else [value])]
        messages = read_messages(turns, earlier)
        for key in dict.fromkeys(unread_keys(turns)):
            self._notes.add_caused("conversation(s) lose a key of their messages", f"{key!r:.40}", self._where)
        for message in messages:
            message["content"] = text_of(message["content"], self._where, self._notes, trim=False)
            if thought := self.text(message.pop("reasoning_content", "")):
                message["reasoning_content"] = thought
        return messages


def trimmed(messages: list[Message]) -> list[Message]:
    return [message | {"content": message["content"].strip()} for message in messages]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _decoded_items(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return [parsed(item) if isinstance(item, str) and item.startswith("{") else item for item in value]


def _plain_turn(turn: Any) -> Any:
    """A number in the place of a text stays as it was written."""
    if not isinstance(turn, dict):
        return plain(turn)
    return {plain(key): str(item) if isinstance(item, WrittenNumber) else plain(item) for key, item in turn.items()}
