"""Which teacher answers a row, and the tokens that it reads."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from verl_opd.data.given_answers import open_thinking
from verl_opd.errors import UserError, first_line
from verl_opd.generation.prompt_files import PromptFiles, Row
from verl_opd.generation.store import AnswerStore, Key
from verl_opd.teachers.prompts import Reading, token_ids


@dataclass(frozen=True)
class Author:
    """A teacher, as far as writing goes."""

    name: str
    reading: Reading
    tokenizer: Any
    stop_ids: list[int]


@dataclass(frozen=True)
class Question:
    row: int
    key: Key
    prompt: list[int]
    opening: str  # a `<think>` that the template has written, and that belongs to the answer


@dataclass
class Survey:
    answered: int = 0
    too_long: int = 0
    unanswered: Counter[str] = field(default_factory=Counter)  # by teacher
    longest: dict[str, tuple[int, int]] = field(default_factory=dict)  # by teacher: a prompt's tokens, and its row


@dataclass(frozen=True)
class Questions:
    files: PromptFiles
    authors: dict[str, Author]  # by their value in the column `teacher_key`
    teacher_key: str
    prompt_key: str
    students_tokenizer: Any
    template_options: dict[str, Any]
    longest_prompt: int | None  # in the student's tokens; training leaves out the others

    def author_of(self, row: Row) -> Author:
        if len(self.authors) == 1:
            return next(iter(self.authors.values()))
        if (route := str(row.values.get(self.teacher_key))) not in self.authors:
            raise UserError(
                f"Row {row.number:,} of data.train_files has {self.teacher_key}={route}, and no teacher has that key. "
                f"Add one with +distillation.teacher_models.NAME.key={route}, or set distillation.teacher_key."
            )
        return self.authors[route]

    def key_of(self, row: Row) -> Key:
        author = self.author_of(row)
        asked = author.name, row.values.get(self.prompt_key), row.values.get(author.reading.prompt_key or "")
        return row.number, hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).digest()[:16]

    def survey(self, store: AnswerStore) -> Survey:
        """Makes every prompt once, so that a bad row is found before any server starts."""
        survey = Survey()
        rows = tqdm(self.files.rows(), "Reading", self.files.count, unit=" rows", delay=1, leave=False, disable=None)
        for row in rows:
            if store.get(self.key_of(row)):
                survey.answered += 1
            elif question := self._question(row):
                name = self.author_of(row).name
                survey.unanswered[name] += 1
                survey.longest[name] = max(survey.longest.get(name, (0, 0)), (len(question.prompt), row.number))
            else:
                survey.too_long += 1
        return survey

    def unanswered(self, author: Author, store: AnswerStore) -> Iterator[Question]:
        rows = (row for row in self.files.rows() if self.author_of(row) is author and not store.get(self.key_of(row)))
        return filter(None, map(self._question, rows))

    def _question(self, row: Row) -> Question | None:
        try:
            return self._rendered(row)
        except Exception as error:
            raise UserError(
                f"No prompt can be made from row {row.number:,} of data.train_files ({type(error).__name__}: "
                f"{first_line(error)}). Correct the row, or convert the file with `verl-opd prepare`."
            ) from error

    def _rendered(self, row: Row) -> Question | None:
        author, student, options = self.author_of(row), self.students_tokenizer, self.template_options
        messages, reading = row.values.get(self.prompt_key), author.reading
        if not (messages and isinstance(messages, list)):
            raise ValueError(f"its column data.prompt_key={self.prompt_key} holds no chat messages")
        if reading.prompt_key and not row.values.get(reading.prompt_key):
            raise ValueError(f"its column {reading.prompt_key}, the teacher's prompt_key, is empty")
        if (
            self.longest_prompt
            and len(token_ids(student, Reading().text(student, messages, options))) > self.longest_prompt
        ):
            return None
        values = row.values | {"raw_prompt": messages, "extra_info": row.values.get("extra_info") or {}}
        messages = reading.messages_without_group(values)
        text = reading.text(reading.renderer(author.tokenizer, student), messages, options)
        return Question(row.number, self.key_of(row), reading.ids(author.tokenizer, student, text), open_thinking(text))
