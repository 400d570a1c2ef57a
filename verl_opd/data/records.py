"""What every reader yields, and which columns it takes it from."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from verl_opd.errors import UserError

# In characters. It bounds memory when a quote is never closed or a file has no line ends.
MAX_RECORD_SIZE = 16_000_000
PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
_SHAREGPT_COLUMN = "conversations"  # only where there is none of those
RESPONSE_COLUMN = "response"
# In order of preference. The last is where a file that is already in verl's format keeps its answers.
ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model")
_TOOLS_NOTE = (
    "row(s) lose their column tools. verl shows the model only the tools of "
    "actor_rollout_ref.rollout.multi_turn.tool_config_path; for your own code, carry the column with --keep tools"
)


class Record(NamedTuple):
    """One input row, with its values as the file had them."""

    where: str  # "data.csv, line 7"
    prompt: Any
    answer: Any
    kept: dict[str, Any]
    response: Any = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layout:
    """The columns to read, spelled as the input spells them."""

    prompt: str
    answer: str | None
    kept: dict[str, str | None]  # output name -> input name
    response: str | None
    notes: tuple[str, ...] = ()  # for each of its rows

    def names(self) -> list[str]:
        wanted = [self.prompt, self.answer, self.response, *self.kept.values()]
        return list(dict.fromkeys(name for name in wanted if name is not None))

    def record(self, where: str, row: Mapping[str, Any]) -> Record:
        kept = {name: None if column is None else row[column] for name, column in self.kept.items()}
        answer, response = (None if column is None else row[column] for column in (self.answer, self.response))
        return Record(where, row[self.prompt], answer, kept, response, self.notes)


@dataclass(frozen=True)
class Columns:
    """The columns that the user asked for. None means the usual names."""

    prompt: str | None = None
    answer: str | None = None
    keep: tuple[str, ...] = ()
    response: str | None = None

    def has_prompt(self, present: Sequence[str]) -> bool:
        return any(_matches(name, present) for name in self._prompt_names(present))

    def count_known(self, present: Sequence[str]) -> int:
        """How many of the wanted columns are there: a header has more of them than a title has."""
        wanted = (*self._prompt_names(present), *self._answer_names(), *self.keep, *filter(None, [self.response]))
        return sum(bool(_matches(name, present)) for name in wanted)

    def layout(self, present: Sequence[str], where: str) -> Layout:
        """Find the columns. Only the prompt must be there, since a JSON record may leave other keys out."""
        prompts = [found for name in self._prompt_names(present) if (found := _find(name, present, where)) is not None]
        if not prompts:
            raise self.no_prompt_error(present, where)
        if len(prompts) > 1:
            raise UserError(f"{where}: {_listed(prompts)} could each hold the prompt. Choose one with --prompt.")
        answers = (_find(name, present, where) for name in self._answer_names())
        answer = next((found for found in answers if found is not None), None)
        unasked = _matches(RESPONSE_COLUMN, present)
        response = _find(self.response, present, where) if self.response else unasked[0] if len(unasked) == 1 else None
        kept = {name: _find(name, present, where) for name in self.keep}
        notes = (_TOOLS_NOTE,) if set(_matches("tools", present)) - set(kept.values()) else ()
        return Layout(prompts[0], answer, kept, None if response == prompts[0] else response, notes)

    def table_layout(self, present: Sequence[str], where: str) -> Layout:
        """Find the columns of an input whose rows all have the same ones."""
        layout = self.layout(present, where)
        self.require_named(present, where)
        return layout

    def require_named(self, present: Sequence[str], where: str) -> None:
        for flag, name in [
            ("--answer", self.answer),
            ("--response", self.response),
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
        is_sharegpt = _matches(_SHAREGPT_COLUMN, present) and not any(
            _matches(name, present) for name in PROMPT_COLUMNS
        )
        return (_SHAREGPT_COLUMN,) if is_sharegpt else PROMPT_COLUMNS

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
