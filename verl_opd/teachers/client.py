"""Scores responses with a served teacher, with a bound on the work in flight."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from verl_opd.services.service import GaveUp, Service
from verl_opd.teachers.connection import ApiKey, TeacherConnection
from verl_opd.teachers.identity import Identity, IdentityWatch
from verl_opd.teachers.image_routes import IMAGE_ROUTES, Pictures
from verl_opd.teachers.probe import ServerInfo, small_question
from verl_opd.teachers.reply import TeacherError, TeacherReply
from verl_opd.teachers.routes import CHOSEN_IDS, ROUTES, Question, Route
from verl_opd.teachers.trials import PROBE_IDS

Result = TypeVar("Result")
Ids = Sequence[int] | np.ndarray
Attempt = Callable[[list[int], list[int]], Awaitable[Result]]  # on a prompt and its response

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

    @abstractmethod
    async def _ask_for_chosen(
        self, prompt: list[int], response: list[int], chosen: np.ndarray, media: dict[str, Any]
    ) -> np.ndarray:
        """Likewise."""

    async def _check(self) -> None:
        await self._ask(PROBE_IDS[:2], PROBE_IDS[2:], {})

    async def score(self, prompt_ids: Ids, response_ids: Ids, **media: Any) -> TeacherReply:
        """The teacher's log-probs at each response token. It waits out an outage, however long."""
        if not len(prompt_ids):
            raise TeacherError("A teacher server cannot score a response to an empty prompt.")
        if not len(response_ids):
            shape = (0, self._topk)
            return TeacherReply(np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty(0, np.float32))
        return await self._answered(partial(self._ask, media=media), prompt_ids, response_ids)

    async def score_chosen(self, prompt_ids: Ids, response_ids: Ids, chosen: np.ndarray, **media: Any) -> np.ndarray:
        """Its log-probs [R, K] of the ids `chosen` [R, K], where −1 is an unused place."""
        self._require_known(chosen[chosen != -1])
        return await self._answered(partial(self._ask_for_chosen, chosen=chosen, media=media), prompt_ids, response_ids)

    async def _answered(self, attempt: Attempt[Result], prompt_ids: Ids, response_ids: Ids) -> Result:
        try:
            return await self._in_turn(attempt, prompt_ids, response_ids)
        except GaveUp as failure:
            raise TeacherError(f"A request to {self.service.name} {failure}") from None

    async def _in_turn(self, attempt: Attempt[Result], prompt_ids: Ids, response_ids: Ids) -> Result:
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
        self._require_known(array := np.asarray(ids))
        return list(array.tolist())

    def _require_known(self, array: np.ndarray) -> None:
        """An id equal to the vocabulary size kills a vLLM server, for every job that shares it."""
        if (unknown := array[(array < 0) | (array >= self._vocab_size)]).size:
            raise TeacherError(
                f"Token id {unknown[0]} is outside the teacher's vocabulary of {self._vocab_size}, so it was not sent. "
                "Student and teacher need the same tokenizer."
            )


class UrlClient(ScoringClient):
    def __init__(
        self,
        name: str,
        url: str,
        key: ApiKey,
        info: ServerInfo,
        vocab_size: int,
        topk: int,
        limits: Limits,
        image_token_id: int | None = None,
    ) -> None:
        self._connection, self._image_token_id = TeacherConnection(url, key), image_token_id
        self._info, self._route = info, ROUTES[info.kind][info.route]
        identity = Identity(info.model, info.weights, info.probe_ids, info.probe_scores)
        probe = small_question(info.model, info.is_adapter, topk, info.probe_ids)
        self._watch = IdentityWatch(self._connection, identity, self._route, probe)
        super().__init__(f"the teacher {name} at {self._connection.url}", vocab_size, topk, limits)

    async def _in_turn(self, attempt: Attempt[Result], prompt_ids: Ids, response_ids: Ids) -> Result:
        """A reply that waits for its check has given up its turn, so the server stays busy."""

        def stamped(prompt: list[int], response: list[int]) -> Awaitable[tuple[Result, int]]:
            return self._watch.stamped(attempt(prompt, response))

        return await self._watch.confirmed(self.service, partial(super()._in_turn, stamped, prompt_ids, response_ids))

    async def _ask(self, prompt: list[int], response: list[int], media: dict[str, Any]) -> TeacherReply:
        return await self._by(self._route, prompt, response, None, media)

    async def _ask_for_chosen(
        self, prompt: list[int], response: list[int], chosen: np.ndarray, media: dict[str, Any]
    ) -> np.ndarray:
        return await self._by(CHOSEN_IDS, prompt, response, chosen, media)

    async def _by(
        self,
        route: Route[Result],
        prompt: list[int],
        response: list[int],
        chosen: np.ndarray | None,
        media: dict[str, Any],
    ) -> Result:
        info = self._info
        question = Question(info.model, info.is_adapter, prompt, response, self._topk, self._vocab_size, chosen)
        body = await route.fetch(self._connection, replace(question, images=await self._images(question, media)))
        return await off_the_event_loop(route.read, question, body)

    async def _images(self, question: Question, media: dict[str, Any]) -> dict[str, Any]:
        if not any(media.get(f"{kind}_data") for kind in ("image", "video", "audio")):
            return {}
        if media.get("video_data") or media.get("audio_data") or not self._info.image_route:
            raise TeacherError(
                f"An episode holds a video, a sound, or an image that the launch did not foresee, and that cannot be "
                f"sent to {self.service.name}. Set its placement to colocated, dedicated or pool."
            )
        assert self._image_token_id is not None
        pictures = Pictures(media["image_data"], self._image_token_id, media.get("mm_processor_kwargs") or {})
        await asyncio.to_thread(lambda: pictures.urls)
        return await IMAGE_ROUTES[self._info.kind][self._info.image_route](self._connection, question, pictures)

    async def _check(self) -> None:
        await self._watch.check()
        if not self._info.probe_scores:  # a server whose engine is dead may still list its models
            await self._watch.score_probe()

    async def close(self) -> None:
        await self._connection.close()
