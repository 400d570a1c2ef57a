"""Keeps a teacher busy with the unanswered prompts, and stores each answer as it comes."""

import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tqdm import tqdm

from verl_opd.errors import UserError, first_line, original_error
from verl_opd.generation.questions import Question
from verl_opd.generation.store import AnswerStore
from verl_opd.services.outages import until_one_fails, watch_for_outages
from verl_opd.teachers.writing import UrlWriter, Written

Write = Callable[[list[int]], Awaitable[Written]]


@dataclass(frozen=True)
class Answering:
    questions: Iterator[Question]
    store: AnswerStore
    stop_names: Sequence[str]
    advance: Callable[[], object]

    async def through(self, write: Write, in_flight: int) -> None:
        await until_one_fails([self._one_at_a_time(write) for _ in range(in_flight)])

    async def through_url(self, server: UrlWriter, write: Write, in_flight: int, deadline: float) -> None:
        watch = watch_for_outages([server.service], deadline, partial(tqdm.write, file=sys.stderr))
        try:
            await until_one_fails([self.through(write, in_flight)], [watch, server.keep_in_touch(deadline)])
        finally:
            await server.close()

    async def _one_at_a_time(self, write: Write) -> None:
        for question in self.questions:
            try:
                answer = await write(question.prompt)
            except Exception as error:
                cause = first_line(original_error(error))
                raise UserError(f"Row {question.row:,} of data.train_files got no answer: {cause}.") from error
            text = answer.text
            if answer.has_stopped:  # a server may spell the stop token out
                text = next((text.removesuffix(name) for name in self.stop_names if text.endswith(name)), text)
            self.store.put(question.key, Written(question.opening + text, answer.has_stopped))
            self.advance()
