"""What every reader yields, and which columns it takes it from."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from verl_opd.errors import UserError

# In characters. It bounds memory when a quote is never closed or a file has no line ends.
MAX_RECORD_SIZE = 16_000_000
PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
_ALPACA_PROMPT, _ALPACA_RESPONSE = "instruction", "output"
_OTHER_PROMPT_COLUMNS = ("conversations", _ALPACA_PROMPT)  # the first of these, where there is none of those
RESPONSE_COLUMN = "response"
TOOLS_COLUMN = "tools"
# In order of preference. The last is where a file that is already in verl's format keeps its answers.
ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model")
# The other parts of a conversation, and the names that their columns have.
_PART_COLUMNS = {
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": (TOOLS_COLUMN, "functions"),
    "reasoning": ("reasoning_content",),  # a column `reasoning` may as well be a switch, or a rater's remark
}
_ALPACA_INPUTS = ("input", "context")


def stopped_column(column: str) -> str:
    return f"{column}_stopped"


STOPPED_COLUMN = stopped_column(RESPONSE_COLUMN)


class Record(NamedTuple):
    """One input row, with its values as the file had them."""

    where: str  # "data.csv, line 7"
    prompt: Any
    answer: Any
    kept: dict[str, Any]
    response: Any = None
    notes: tuple[str, ...] = ()
    parts: Mapping[str, Any] = MappingProxyType({})  # system, history, input, tools, reasoning and stopped
    left_out: tuple[str, ...] = ()  # columns
    is_response_apart: bool = False  # it has a column of its own, even if this row leaves that empty


@dataclass(frozen=True)
class ColumnMap:
    """The columns to read, spelled as the input spells them."""

    prompt: str
    answer: str | None
    kept: dict[str, str | None]  # output name -> input name
    response: str | None
    is_response_apart: bool
    parts: dict[str, str]
    left_out: tuple[str, ...]
    notes: tuple[str, ...]  # for each of its rows

    def names(self) -> list[str]:
        wanted = [self.prompt, self.answer, self.response, *self.kept.values(), *self.parts.values()]
        return list(dict.fromkeys(name for name in wanted if name is not None))

    def record(self, where: str, row: Mapping[str, Any]) -> Record:
        kept = {name: None if column is None else row[column] for name, column in self.kept.items()}
        answer, response = (None if column is None else row[column] for column in (self.answer, self.response))
        parts = {part: row[column] for part, column in self.parts.items()}
        return Record(
            where, row[self.prompt], answer, kept, response, self.notes, parts, self.left_out, self.is_response_apart
        )


@dataclass(frozen=True)
class Columns:
    """The columns that the user asked for. None means the usual names."""

    prompt: str | None = None
    answer: str | None = None
    keep: tuple[str, ...] = ()
    response: str | None = None
    reasoning: str | None = None

    def has_prompt(self, present: Sequence[str]) -> bool:
        return any(_matches(name, present) for name in self._prompt_names(present))

    def count_known(self, present: Sequence[str]) -> int:
        """How many of the wanted columns are there: a header has more of them than a title has."""
        wanted = (*self._prompt_names(present), *self._answer_names(), *self.keep, *filter(None, [self.response]))
        return sum(bool(_matches(name, present)) for name in wanted)

    def column_map(self, present: Sequence[str], where: str) -> ColumnMap:
        """Find the columns. Only the prompt must be there, since a JSON record may leave other keys out."""
        prompts = [found for name in self._prompt_names(present) if (found := _find(name, present, where)) is not None]
        if not prompts:
            raise self.no_prompt_error(present, where)
        if len(prompts) > 1:
            raise UserError(f"{where}: {_listed(prompts)} could each hold the prompt. Choose one with --prompt.")
        answers = (_find(name, present, where) for name in self._answer_names())
        answer = next((found for found in answers if found is not None), None)
        prompt = prompts[0]
        response = self._response_column(prompt, answer, present, where)
        is_response_apart = response != prompt and (response is not None or self.response is not None)
        kept = {name: _find(name, present, where) for name in self.keep}
        free = [column for column in present if column not in (prompt, answer, response)]
        parts, notes = {}, []
        for part, names in self._part_names(prompt, response).items():
            column = next((found for name in names if (found := _find(name, free, where)) is not None), None)
            if column is None:
                continue
            # A system prompt may be meant for the teacher alone, and a column of that name may hold something else.
            if column not in kept.values() or part in ("tools", "stopped") or (part == "reasoning" and self.reasoning):
                parts[part] = column
            else:
                notes.append(f"row(s) carry the column {column!r} by --keep, so it is no part of their conversation")
        left_out = tuple(column for column in free if column not in (*kept.values(), *parts.values()))
        response = response if is_response_apart else None
        return ColumnMap(prompt, answer, kept, response, is_response_apart, parts, left_out, tuple(notes))

    def table_column_map(self, present: Sequence[str], where: str) -> ColumnMap:
        """Find the columns of an input whose rows all have the same ones."""
        column_map = self.column_map(present, where)
        self.require_named(present, where)
        return column_map

    def require_named(self, present: Sequence[str], where: str) -> None:
        for flag, name in [
            ("--answer", self.answer),
            ("--response", self.response),
            ("--reasoning", self.reasoning),
            *(("--keep", name) for name in self.keep),
        ]:
            if name is not None and not _matches(name, present):
                raise UserError(f"{where}: {flag} {name} matches no column. Choose from {_listed(present)}.")

    def no_prompt_error(self, present: Sequence[str], where: str) -> UserError:
        return UserError(
            f"{where}: no column is named {' or '.join(self._prompt_names(present))}; found {_listed(present)}. "
            "Name the column that holds the prompts with --prompt."
        )

    def _prompt_names(self, present: Sequence[str]) -> tuple[str, ...]:
        if self.prompt is not None:
            return (self.prompt,)
        if any(_matches(name, present) for name in PROMPT_COLUMNS):
            return PROMPT_COLUMNS
        return next(((name,) for name in _OTHER_PROMPT_COLUMNS if _matches(name, present)), PROMPT_COLUMNS)

    def _response_column(self, prompt: str, answer: str | None, present: Sequence[str], where: str) -> str | None:
        if self.response:
            return _find(self.response, present, where)
        unasked = _matches(RESPONSE_COLUMN, present)
        if not unasked and _folded(prompt) == _ALPACA_PROMPT:
            unasked = [column for column in _matches(_ALPACA_RESPONSE, present) if column != answer]
        return unasked[0] if len(unasked) == 1 else None

    def _part_names(self, prompt: str, response: str | None) -> dict[str, tuple[str, ...]]:
        names: dict[str, tuple[str, ...]] = dict(_PART_COLUMNS)
        if _folded(prompt) == _ALPACA_PROMPT:
            names["input"] = _ALPACA_INPUTS
        if response is not None:
            names["stopped"] = (stopped_column(response.strip()),)
        if self.reasoning is not None:
            names["reasoning"] = (self.reasoning,)
        return names

    def _answer_names(self) -> tuple[str, ...]:
        return ANSWER_COLUMNS if self.answer is None else (self.answer,)


def too_large_error(where: str) -> UserError:
    return UserError(
        f"{where}: the record is larger than the limit of {MAX_RECORD_SIZE:,} characters. "
        "Look for a missing quote or line end, or remove the record."
    )


def _find(name: str, present: Sequence[str], where: str) -> str | None:
    found = _matches(name, present)
    if len(found) > 1:
        found = [column for column in found if column == name] or found
    if len(found) > 1:
        raise UserError(f"{where}: {len(found)} columns are named {name!r}. Rename all but one.")
    return found[0] if found else None


def _matches(name: str, present: Sequence[str]) -> list[str]:
    folded = _folded(name)
    return [column for column in present if _folded(column) == folded]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _listed(names: Sequence[str]) -> str:
    shown = [repr(name if len(name) <= 40 else name[:40] + "...") for name in names[:20]]
    return ", ".join(shown + ["..."] * (len(names) > 20)) or "none"
