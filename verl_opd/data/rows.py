"""Turns the values of one input record into a row of verl's format."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any

from verl_opd.data.json_file import WrittenNumber
from verl_opd.data.records import RESPONSE_COLUMN, Columns, Record
from verl_opd.data.templates import TEMPLATES, Message
from verl_opd.errors import UserError

_CONVERSATION_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["']((role|content)["']\s*:|from["']\s*:\s*["'](human|system)["'])"""
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# With a single backslash, JSON reads \boxed and \frac as a control character and some letters.
_SWALLOWED_LATEX = re.compile("\b[a-z]|\f(?:rac|orall)|\t(?:imes|ext|heta)\\b|\r(?:ight|ho)\\b")
_DECIMAL_COMMA = re.compile(r"-?\d[\d.\s]*,(?!\d{3}$)\d+")


class Notes:
    """What the user should hear about without the conversion stopping: each kind once, with a count."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, note: str, where: str) -> None:
        self._counts[note] += 1
        self._first.setdefault(note, where)

    def lines(self) -> list[str]:
        return [f"{count:,} {note} (first: {self._first[note]})" for note, count in self._counts.items()]


class RowBuilder:
    def __init__(self, template: str | None, data_source: str, columns: Columns) -> None:
        self.notes = Notes()
        self.rows = 0
        self.answers = 0
        self.responses = 0
        self._takes_responses, self._needs_responses = RESPONSE_COLUMN not in columns.keep, columns.response is not None
        self._template = template
        self._data_source = data_source

    def build(self, record: Record) -> dict[str, Any] | None:
        """The row, or None for a record with no prompt, or without the response that was asked for."""
        for note in record.notes:
            self.notes.add(note, record.where)
        try:
            messages, replies = _split_at_replies(self._messages(record.prompt, record.where))
            response = self._response(record) if self._takes_responses else []
            answer = self._answer(record.answer, record.where)
            kept = {name: _plain(value) for name, value in record.kept.items()}
        except UnicodeError as error:
            raise UserError(
                f"{record.where}: the text has half of a character ({error.args[1][error.args[2]]!r}), "
                "probably from a cut emoji. Remove it."
            ) from error
        if not any(message["content"] for message in messages):
            self.notes.add("row(s) skipped for having no prompt", record.where)
            return None
        prompt = self._templated(messages, record.where)
        if replies and (response or not self._takes_responses or not all(each["content"] for each in replies)):
            self.notes.add(
                "conversation(s) lost their last assistant reply, which the student will write", record.where
            )
        elif replies:
            self.notes.add("conversation(s) have their last assistant reply moved to the column response", record.where)
            response = prompt + replies if any(each["role"] == "assistant" for each in prompt) else replies
        if self._needs_responses and not response:
            self.notes.add("row(s) skipped for having no response", record.where)
            return None
        if "data_source" in kept:  # verl groups metrics by it, so it must be text in every row
            kept["data_source"] = self._text(record.kept["data_source"], record.where) or self._data_source
        row = {
            "prompt": prompt,
            "data_source": self._data_source,
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": self.rows},
        }
        self.rows += 1
        self.answers += answer is not None
        self.responses += bool(response)
        return row | {RESPONSE_COLUMN: response or None} | kept

    def _response(self, record: Record) -> list[Message]:
        """A column that nobody has asked for must not stop the conversion."""
        try:
            return self._response_messages(record.response, record.where)
        except (UserError, UnicodeError):
            if self._needs_responses:
                raise
            self.notes.add(
                "value(s) of the column response are neither text nor a reply, and are left out", record.where
            )
            return []

    def _response_messages(self, value: Any, where: str) -> list[Message]:
        if isinstance(value, str) and _CONVERSATION_AS_TEXT.match(value):
            with suppress(UserError):  # an answer may well be JSON of another kind
                return self._response_messages(_parsed_conversation(value, where), where)
        if not isinstance(value, list | dict):
            return [{"role": "assistant", "content": text}] if (text := self._text(value, where)) else []
        turns = value if isinstance(value, list) else [value]
        if not all(isinstance(turn, dict) for turn in turns):
            raise UserError(
                f"{where}: the response has several parts ({value!s:.60}), and is no list of messages. "
                "Write it as one text, or choose another column with --response."
            )
        messages = [self._message(turn, where) for turn in turns]
        return messages if messages and messages[-1]["role"] == "assistant" and messages[-1]["content"] else []

    def _messages(self, prompt: Any, where: str) -> list[Message]:
        if isinstance(prompt, str) and _CONVERSATION_AS_TEXT.match(prompt):
            prompt = _parsed_conversation(prompt, where)
        if isinstance(prompt, dict) and "role" not in prompt:
            raise UserError(
                f"{where}: the prompt is an object ({prompt!s:.60}), not text or a list of messages. Choose another "
                'column with --prompt. If pandas wrote the file, write it with orient="records".'
            )
        if not isinstance(prompt, list | dict):
            text = self._text(prompt, where)
            return [{"role": "user", "content": text}] if text else []
        return [self._message(message, where) for message in (prompt if isinstance(prompt, list) else [prompt])]

    def _message(self, message: Any, where: str) -> Message:
        if isinstance(message, dict) and "role" not in message and isinstance(message.get("from"), str):
            speaker = _SHAREGPT_ROLES.get(message["from"].strip().lower(), message["from"])
            message = message | {"role": speaker} | ({"content": message["value"]} if "value" in message else {})
        if not isinstance(message, dict) or not isinstance(message.get("role"), str) or "content" not in message:
            raise UserError(
                f'{where}: a message needs a "role" and a "content", found {message!s:.60}. '
                "Rename its keys, or choose another column with --prompt."
            )
        content = message["content"]
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if isinstance(content, list | dict) or message.get("tool_calls"):
            raise UserError(
                f"{where}: a message holds more than text, and the rest would be lost. Write it as text; "
                "for a picture, put <image> in the text and carry the pictures with --keep images."
            )
        if message.get("reasoning_content"):
            self.notes.add("message(s) lost their reasoning_content; to train on it, put it in the content", where)
        return {"role": _plain(message["role"]).strip().lower(), "content": self._text(content, where)}

    def _answer(self, answer: Any, where: str) -> str | None:
        if isinstance(answer, dict) and "ground_truth" in answer:
            answer = answer["ground_truth"]
        if any(_SWALLOWED_LATEX.search(str(each)) for each in (answer if isinstance(answer, list) else [answer])):
            raise UserError(
                f"{where}: the answer {answer!r:.60} has a control character where LaTeX was meant, so nothing would "
                r"match it. In JSON, write two backslashes, as in \\frac."
            )
        if isinstance(answer, list) and len(answer) <= 1:
            answer = answer[0] if answer else None
        if isinstance(answer, list) and not any(isinstance(each, list | dict) for each in answer):
            accepted = list(dict.fromkeys(filter(None, (self._text(each, where) for each in answer))))
            if len(accepted) < 2:
                return next(iter(accepted), None)
            self.notes.add("answer(s) are lists, any item of which scores; if all are needed, write one text", where)
            return json.dumps(accepted, ensure_ascii=False)
        if isinstance(answer, list | dict):
            raise UserError(
                f"{where}: the answer has several parts ({answer!s:.60}), and is no plain list of accepted answers. "
                "Write it as one text, or choose another column with --answer."
            )
        text = self._text(answer, where)
        if _DECIMAL_COMMA.fullmatch(text):
            self.notes.add("answer(s) such as 7,25 are kept as written; for a decimal, write 7.25", where)
        return text or None

    def _text(self, value: Any, where: str) -> str:
        if not isinstance(value, str):
            if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is pandas' empty cell
                return ""
            if isinstance(value, bytes):
                try:
                    return self._text(value.decode(), where)
                except UnicodeDecodeError as error:
                    raise UserError(f"{where}: the value is binary, not UTF-8 text. Choose another column.") from error
            return str(value).lower() if isinstance(value, bool) else str(value)
        if _SWALLOWED_LATEX.search(value):
            self.notes.add(r"value(s) have a control character where LaTeX was meant; in JSON write \\frac", where)
        text = unicodedata.normalize("NFC", _plain(str(value))).replace("\r\n", "\n").replace("\0", "").strip()
        if "\xa0" in text:
            self.notes.add("value(s) keep no-break spaces, which tokenize differently from plain ones", where)
        return text

    def _templated(self, messages: list[Message], where: str) -> list[Message]:
        if self._template is None:
            return messages
        try:
            return TEMPLATES[self._template].apply(messages)
        except ValueError as error:
            raise UserError(f"{where}: --template {self._template} does not fit: {error}. Drop --template.") from error


def _split_at_replies(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The assistant's messages at the end, and all that comes before them."""
    end = max((place + 1 for place, message in enumerate(messages) if message["role"] != "assistant"), default=0)
    return messages[:end], messages[end:]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _parsed_conversation(text: str, where: str) -> Any:
    """A table cell holds a conversation as JSON or, when pandas wrote it, as a Python literal."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(text.strip())
    raise UserError(f"{where}: the prompt starts like a list of messages, but is not valid JSON. Correct it.")


def _plain(value: Any) -> Any:
    """The value as Arrow can store it: numbers are numbers again, and text that is not valid Unicode raises."""
    if isinstance(value, WrittenNumber):
        return json.loads(value)
    if isinstance(value, str):
        if not value.isascii():
            value.encode()
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return value
