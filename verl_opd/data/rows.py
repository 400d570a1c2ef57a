"""Turns the values of one input record into a row of verl's format."""

import json
import re
from typing import Any

from verl_opd.data.cells import Cells
from verl_opd.data.exchange import Exchange, ExchangeReader
from verl_opd.data.messages import TRUTHS, BadConversation, Message
from verl_opd.data.notes import Notes
from verl_opd.data.records import RESPONSE_COLUMN, STOPPED_COLUMN, TOOLS_COLUMN, Columns, Record
from verl_opd.data.templates import TEMPLATES
from verl_opd.data.values import answer_of, plain, text_of
from verl_opd.errors import UserError

_DETAILS_OF_CAUSE = re.compile(r" in turn \d.*| \(.*", re.DOTALL)
_STOPPED: dict[str, bool | None] = {**TRUTHS, "": None}


class RowBuilder:
    def __init__(self, template: str | None, data_source: str, columns: Columns, skip_bad: bool) -> None:
        self.notes = Notes()
        self.rows = 0
        self.answers = 0
        self.responses = 0
        self._takes_responses, self._needs_responses = RESPONSE_COLUMN not in columns.keep, columns.response is not None
        self._template = template
        self._data_source = data_source
        self._skip_bad = skip_bad

    def build(self, record: Record) -> dict[str, Any] | None:
        """The row, or None for a record that is skipped, and counted."""
        for note in record.notes:
            self.notes.add(note, record.where)
        self.notes.add_names("column(s) are left out (--keep carries one)", record.left_out)
        try:
            return self._row(record)
        except UnicodeError as error:
            raise UserError(
                f"{record.where}: the text has half of a character ({error.args[1][error.args[2]]!r}), "
                "probably from a cut emoji. Remove it."
            ) from error
        except BadConversation as error:
            if self._skip_bad:
                cause = f"the conversation {_DETAILS_OF_CAUSE.sub('', str(error))}"
                self.notes.add_caused("row(s) skipped", cause, record.where)
                return None
            remedy = "Correct it, or skip such rows with --skip-bad."
            if "part that is not text" in str(error):
                remedy += " For a picture, put <image> in the text and carry the pictures with --keep images."
            raise UserError(f"{record.where}: the conversation {error}. {remedy}") from error

    def _row(self, record: Record) -> dict[str, Any] | None:
        exchange = ExchangeReader(record, self.notes, self._takes_responses, self._needs_responses).read()
        answer = answer_of(record.answer, record.where, self.notes)
        kept = {name: plain(value) for name, value in record.kept.items()}
        if not exchange.prompt:
            self.notes.add("row(s) skipped for having no prompt", record.where)
            return None
        prompt, response = self._templated(exchange, record.where)
        if self._needs_responses and not response:
            self.notes.add("row(s) skipped for having no response", record.where)
            return None
        if "data_source" in kept:  # verl groups metrics by it, so it must be text in every row
            kept["data_source"] = text_of(record.kept["data_source"], record.where, self.notes) or self._data_source
        row = {
            "prompt": _stored(prompt),
            "data_source": self._data_source,
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": self.rows},
            RESPONSE_COLUMN: _stored(response) or None,
            STOPPED_COLUMN: self._has_stopped(record) if "stopped" in record.parts else None,
            TOOLS_COLUMN: None if TOOLS_COLUMN in kept else self._tools(record),
        }
        if STOPPED_COLUMN in kept and "stopped" in record.parts:  # a CSV file's "False" would be true
            del kept[STOPPED_COLUMN]
        self.rows += 1
        self.answers += answer is not None
        self.responses += bool(response)
        return row | kept

    def _tools(self, record: Record) -> str | None:
        tools = Cells(record.where, self.notes).tools(record.parts["tools"]) if "tools" in record.parts else []
        return _json(tools) if tools else None

    def _has_stopped(self, record: Record) -> bool | None:
        text = text_of(record.parts["stopped"], record.where, self.notes)
        if text.lower() not in _STOPPED:
            raise UserError(
                f"{record.where}: the column that tells whether the response stopped has {text!r:.40}. "
                "Write true, or false for an answer that was cut."
            )
        return _STOPPED[text.lower()]

    def _templated(self, exchange: Exchange, where: str) -> Exchange:
        if self._template is None:
            return exchange
        try:
            return exchange.wrapped(TEMPLATES[self._template])
        except ValueError as error:
            raise UserError(f"{where}: --template {self._template} does not fit: {error}. Drop --template.") from error


def _stored(messages: list[Message]) -> list[Message]:
    """With arguments as text, since Arrow would give each call the keys of all the others."""
    return [
        message | {"tool_calls": list(map(_stored_call, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def _stored_call(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}


def _json(value: Any) -> str:
    """Parquet may hold dates, which JSON has no type for."""
    return str(plain(json.dumps(value, ensure_ascii=False, default=str)))
