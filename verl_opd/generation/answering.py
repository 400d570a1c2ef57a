"""Keeps a teacher busy with the unanswered prompts, and stores each answer as it comes."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tqdm import tqdm

from verl_opd.errors import UserError, first_line, original_error
from verl_opd.generation.questions import Question
from verl_opd.generation.store import AnswerStore
from verl_opd.services.outages import OutageWatch
from verl_opd.teachers.writing import UrlWriter, Written

Write = Callable[[list[int]], Awaitable[Written]]
_SECONDS_BETWEEN_LOOKS = 1.0
_CHECKS_A_DEADLINE = 20


@dataclass(frozen=True)
class Answering:
    questions: Iterator[Question]
    store: AnswerStore
    stop_names: Sequence[str]
    advance: Callable[[], object]

    async def through(self, write: Write, in_flight: int) -> None:
        await _until_one_fails([self._one_at_a_time(write) for _ in range(in_flight)])

    async def through_url(self, server: UrlWriter, write: Write, in_flight: int, deadline: float) -> None:
        watch = OutageWatch(deadline, partial(tqdm.write, file=sys.stderr))

        async def look() -> None:
            while True:
                watch.look([server.service.status()])
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

        try:
            await _until_one_fails(
                [self.through(write, in_flight)], [look(), server.keep_in_touch(deadline / _CHECKS_A_DEADLINE)]
            )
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


async def _until_one_fails(
    work: Sequence[Coroutine[Any, Any, None]], watchers: Sequence[Coroutine[Any, Any, None]] = ()
) -> None:
    """Or until the work is done. Python 3.10 has no TaskGroup."""
    working, watching = (list(map(asyncio.ensure_future, each)) for each in (work, watchers))
    try:
        ends: list[asyncio.Future[Any]] = [asyncio.gather(*working), *watching]
        await next(asyncio.as_completed(ends))
    finally:
        for task in working + watching:
            task.cancel()
        await asyncio.gather(*working, *watching, return_exceptions=True)
