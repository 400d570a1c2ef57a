"""Scores responses with a served teacher, with a bound on the work in flight."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from verl_opd.services.service import GaveUp, Service
from verl_opd.teachers.connection import ApiKey, TeacherConnection
from verl_opd.teachers.identity import Identity, IdentityWatch
from verl_opd.teachers.probe import PROBE_IDS, ServerInfo, small_question
from verl_opd.teachers.reply import TeacherError, TeacherReply
from verl_opd.teachers.routes import ROUTES, Question

Result = TypeVar("Result")
Ids = Sequence[int] | np.ndarray

# More threads would only take turns at the GIL, each with a reply half decoded.
_DECODER = ThreadPoolExecutor(max_workers=1, thread_name_prefix="teacher-replies")


async def off_the_event_loop(function: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_DECODER, function, *arguments)


@dataclass(frozen=True)
class Limits:
    """Of one client."""

    requests: float
    tokens: float
    timeout: float
    retries: int


class ScoringClient(ABC):
    """`vocab_size` bounds the ids that are sent. The ids that come back may be any in the server's vocabulary."""

    def __init__(self, name: str, vocab_size: int, topk: int, limits: Limits) -> None:
        self.service = Service(name, limits.retries, limits.timeout, self._check)
        self._vocab_size, self._topk, self._limits = vocab_size, topk, limits
        self._in_flight: list[int] = []  # the tokens of each request
        self._head_of_queue, self._has_more_room = asyncio.Lock(), asyncio.Event()

    @abstractmethod
    async def _ask(self, prompt: list[int], response: list[int], media: dict[str, Any]) -> TeacherReply:
        """One attempt. Raises Transient where another might succeed."""

    async def _check(self) -> None:
        await self._ask(PROBE_IDS[:2], PROBE_IDS[2:], {})

    async def score(self, prompt_ids: Ids, response_ids: Ids, **media: Any) -> TeacherReply:
        """The teacher's log-probs at each response token. It waits out an outage, however long."""
        if not len(prompt_ids):
            raise TeacherError("A teacher server cannot score a response to an empty prompt.")
        if not len(response_ids):
            shape = (0, self._topk)
            return TeacherReply(np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty(0, np.float32))
        try:
            return await self._score(prompt_ids, response_ids, media)
        except GaveUp as failure:
            raise TeacherError(f"A request to {self.service.name} {failure}") from None

    async def _score(self, prompt_ids: Ids, response_ids: Ids, media: dict[str, Any]) -> TeacherReply:
        return await self._in_turn(partial(self._ask, media=media), prompt_ids, response_ids)

    async def _in_turn(
        self, attempt: Callable[[list[int], list[int]], Awaitable[Result]], prompt_ids: Ids, response_ids: Ids
    ) -> Result:
        tokens = len(prompt_ids) + len(response_ids)
        async with self._admitted(tokens):
            prompt, response = self._known_ids(prompt_ids), self._known_ids(response_ids)
            # If one request is more than a client's share, the server has that much more in its queue.
            patience = max(1.0, tokens / self._limits.tokens)
            return await self.service.call(lambda: attempt(prompt, response), patience)

    @asynccontextmanager
    async def _admitted(self, tokens: int) -> AsyncIterator[None]:
        """In order of arrival. One request may always fly, however long it is."""
        flying, limits = self._in_flight, self._limits
        async with self._head_of_queue:
            while flying and (len(flying) >= limits.requests or sum(flying) + tokens > limits.tokens):
                self._has_more_room.clear()
                await self._has_more_room.wait()
            flying.append(tokens)
        try:
            yield
        finally:
            flying.remove(tokens)
            self._has_more_room.set()

    def _known_ids(self, ids: Ids) -> list[int]:
        """An id equal to the vocabulary size kills a vLLM server, for every job that shares it."""
        array = np.asarray(ids)
        if (unknown := array[(array < 0) | (array >= self._vocab_size)]).size:
            raise TeacherError(
                f"Token id {unknown[0]} is outside the teacher's vocabulary of {self._vocab_size}, so it was not sent. "
                "Student and teacher need the same tokenizer."
            )
        return list(array.tolist())


class UrlClient(ScoringClient):
    def __init__(self, name: str, url: str, key: ApiKey, info: ServerInfo, vocab_size: int, topk: int, limits: Limits):
        self._connection = TeacherConnection(url, key)
        self._info, self._route = info, ROUTES[info.kind][info.route]
        identity = Identity(info.model, info.weights, info.probe_ids, info.probe_scores)
        probe = small_question(info.model, info.is_adapter, topk, info.probe_ids)
        self._watch = IdentityWatch(self._connection, identity, self._route, probe)
        super().__init__(f"the teacher {name} at {self._connection.url}", vocab_size, topk, limits)

    async def _score(self, prompt_ids: Ids, response_ids: Ids, media: dict[str, Any]) -> TeacherReply:
        """A reply that waits for its check has given up its turn, so the server stays busy."""

        def attempt(prompt: list[int], response: list[int]) -> Awaitable[tuple[TeacherReply, int]]:
            return self._watch.stamped(self._ask(prompt, response, media))

        return await self._watch.confirmed(self.service, lambda: self._in_turn(attempt, prompt_ids, response_ids))

    async def _ask(self, prompt: list[int], response: list[int], media: dict[str, Any]) -> TeacherReply:
        if any(media.values()):
            raise TeacherError(
                f"An episode holds an image, video or sound, which cannot be sent to {self.service.name}. "
                "Set its placement to colocated or pool."
            )
        info = self._info
        question = Question(info.model, info.is_adapter, prompt, response, self._topk, self._vocab_size)
        body = await self._route.fetch(self._connection, question)
        return await off_the_event_loop(self._route.read, question, body)

    async def _check(self) -> None:
        await self._watch.check()
        if not self._info.probe_scores:  # a server whose engine is dead may still list its models
            await self._watch.score_probe()

    async def close(self) -> None:
        await self._connection.close()
