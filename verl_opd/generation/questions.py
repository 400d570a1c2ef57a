"""Which teacher answers a row, and the tokens that it reads."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from typing import Any

from tqdm import tqdm

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.thoughts import open_thinking
from verl_opd.chat.turns import CannotCarry, Rendering, prompt_text
from verl_opd.data.given_answers import is_begun, read_prompt, tools_of
from verl_opd.data.tool_calls import without_nulls
from verl_opd.errors import UserError, first_line
from verl_opd.generation.keys import Key, code_fingerprint, digest
from verl_opd.generation.prompt_files import PromptFiles, Row
from verl_opd.generation.store import AnswerStore
from verl_opd.teachers.prompts import SUCCESSFUL_SIBLING, Messages, TeacherPromptSpec
from verl_opd.teachers.writing import Written

# Some templates write today's date, which is no reason to answer again tomorrow.
_STOPPED_CLOCK = {"strftime_now": date(2000, 1, 1).strftime}
_CALLS_TO_SHOW_CHANCE = 32


@dataclass(frozen=True)
class Author:
    """A teacher, as far as writing goes."""

    name: str
    prompt_spec: TeacherPromptSpec
    tokenizer: Any
    template: ChatTemplate
    stop_ids: list[int]

    @property
    def custom_prompt_fn(self) -> str | None:
        """With no group, the built-in one adds nothing."""
        return None if self.prompt_spec.prompt_fn == SUCCESSFUL_SIBLING else self.prompt_spec.prompt_fn

    @cached_property
    def undated_template(self) -> ChatTemplate:
        return ChatTemplate(self.template.tokenizer, self.template.options | _STOPPED_CLOCK)

    @cached_property
    def prompt_fn_code(self) -> str | None:
        return code_fingerprint(str(self.prompt_spec.prompt_fn))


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
    outdated: int = 0  # of the unanswered: those with an answer to another prompt, or to an unknown one
    unanswered: Counter[str] = field(default_factory=Counter)  # by teacher
    longest: dict[str, tuple[int, int]] = field(default_factory=dict)  # by teacher: a prompt's tokens, and its row


@dataclass(frozen=True)
class Questions:
    files: PromptFiles
    authors: dict[str, Author]  # by name
    writer_of: Callable[[str], str | None]  # from a row's value in the column `teacher_key` to its author's name
    teacher_key: str
    prompt_key: str
    students_template: ChatTemplate
    longest_prompt: int | None  # in the student's tokens; training leaves out the others

    def author_of(self, row: Row) -> Author:
        if (name := self.writer_of(route := str(row.values.get(self.teacher_key)))) is None:
            raise UserError(
                f"Row {row.number:,} of data.train_files has {self.teacher_key}={route}, and no teacher has that key. "
                f"Add one with +distillation.teacher_models.NAME.key={route}, or set distillation.teacher_key."
            )
        return self.authors[name]

    def survey(self, store: AnswerStore) -> Survey:
        """Makes every prompt once, so that a bad row is found before any server starts. Chooses the stored answers."""
        survey = Survey()
        rows = tqdm(self.files.rows(), "Reading", self.files.count, unit=" rows", delay=1, leave=False, disable=None)
        for row in rows:
            name = self.author_of(row).name
            if not (question := self._question(row)):
                survey.too_long += 1
            elif stored := self._stored_answer(row, question.key, store):
                store.choose(row.number, stored)
                survey.answered += 1
            else:
                survey.outdated += bool(store.answers_to(row.number))
                survey.unanswered[name] += 1
                survey.longest[name] = max(survey.longest.get(name, (0, 0)), (len(question.prompt), row.number))
        return survey

    def unanswered(self, author: Author, store: AnswerStore) -> Iterator[Question]:
        """After the survey."""
        rows = (row for row in self.files.rows() if self.author_of(row) is author and not store.chosen(row.number))
        return filter(None, map(self._question, rows))

    def _stored_answer(self, row: Row, key: Key, store: AnswerStore) -> bytes | None:
        """The digest of one that is right for the row as it is now."""
        author, answers = self.author_of(row), store.answers_to(row.number)
        if same := [found for found, written_to in answers if written_to and written_to.read == key.read]:
            if (same[0], key) not in answers:  # its source is new, and the next draw may not be so lucky
                store.note_key(same[0], key)
            return same[0]
        if author.custom_prompt_fn:
            drawn = [found for found, written_to in answers if written_to and written_to.source == key.source]
            return drawn[0] if drawn and self._is_random(row) else None
        # The first stores knew an answer by these columns, which decide the prompt unless a `prompt_fn` has a say.
        columns = digest(
            author.name, row.values.get(self.prompt_key), row.values.get(author.prompt_spec.prompt_key or "")
        )
        if (columns, None) not in answers:
            return None
        store.note_key(columns, key)
        return columns

    def _is_random(self, row: Row) -> bool:
        """If not, something else that the `prompt_fn` reads has changed, such as a file."""
        with _naming(row):
            first = self._messages(row)
            return any(self._messages(row) != first for _ in range(_CALLS_TO_SHOW_CHANCE))

    def _question(self, row: Row) -> Question | None:
        """None if the prompt is too long."""
        with _naming(row):
            return self._rendered(row) if self._fits(row) else None

    def _fits(self, row: Row) -> bool:
        student, prompt_spec = self.students_template, self.author_of(row).prompt_spec
        if not ((messages := row.values.get(self.prompt_key)) and isinstance(messages, list)):
            raise ValueError(f"its column data.prompt_key={self.prompt_key} holds no chat messages")
        if prompt_spec.prompt_key and not row.values.get(prompt_spec.prompt_key):
            raise ValueError(f"its column {prompt_spec.prompt_key}, the teacher's prompt_key, is empty")
        if not self.longest_prompt:
            return True
        return (
            len(student.encode(prompt_text(student, read_prompt(messages), tools_of(row.values))))
            <= self.longest_prompt
        )

    def _messages(self, row: Row) -> Messages:
        added = {"raw_prompt": row.values[self.prompt_key], "extra_info": row.values.get("extra_info") or {}}
        return self.author_of(row).prompt_spec.messages_without_group(row.values | added)

    def _rendered(self, row: Row) -> Question:
        author, messages, tools = self.author_of(row), self._messages(row), tools_of(row.values)
        template, to_ids = author.template, partial(author.prompt_spec.ids, author.tokenizer, author.template)
        if tools or len(messages) > 1:
            Rendering(template, messages, tools, is_unfinished=True).require_whole()
        if tools and author.name not in self._can_call:
            raise ValueError(
                f"it has tools, and a call that {author.name} writes would be no call in the student's chat template"
            )
        text, undated = (prompt_text(each, messages, tools) for each in (template, author.undated_template))
        ids, teacher, source = to_ids(text), (author.name, author.stop_ids), b""
        if author.custom_prompt_fn:  # a file with a new column gives every row of the other files a null
            source = digest(teacher, template.tokenizer.chat_template, author.prompt_fn_code, without_nulls(row.values))
        key = Key(row.number, digest(teacher, ids if undated == text else to_ids(undated)), source)
        return Question(row.number, key, ids, "" if is_begun(messages) else open_thinking(text))

    @cached_property
    def _can_call(self) -> set[str]:
        """An answer is stored as text, so a call in it stays in its teacher's format."""
        students = self.students_template.dialect
        return {author.name for author in self.authors.values() if students.takes_calls_of(author.template.dialect)}

    def answer_to(self, row: Row, store: AnswerStore) -> Written | None:
        """Without the markup of its teacher's family, which the student's template would take for text."""
        written = store.chosen(row.number)
        return written and replace(written, text=self.author_of(row).template.without_markup(written.text))


@contextmanager
def _naming(row: Row) -> Iterator[None]:
    try:
        yield
    except CannotCarry as error:
        raise UserError(
            f"In row {row.number:,} of data.train_files, the chat template {error}. Remove such rows, or set "
            "the teacher's chat_template, or actor_rollout_ref.model.custom_chat_template."
        ) from error
    except Exception as error:
        raise UserError(
            f"No prompt can be made from row {row.number:,} of data.train_files ({type(error).__name__}: "
            f"{first_line(error)}). Correct the row, or convert the file with `verl-opd prepare`."
        ) from error
