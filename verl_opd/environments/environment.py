"""Starts episodes on an OpenEnv server: within its capacity, and through its outages."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import aiohttp

from verl_opd.environments.failures import EnvironmentLost, EpisodeFailed, EpisodeTimeout
from verl_opd.environments.health import Address, health_problem
from verl_opd.environments.session import MOST_REPLY_BYTES, Session, Turn
from verl_opd.environments.text import text_to_action
from verl_opd.errors import UserError
from verl_opd.services.access import ReplyTooLarge, connection_failure, read_at_most
from verl_opd.services.service import GaveUp, Service, Transient

_RETRIES = 2
_FULL = "it has no free session (raise max_concurrent_envs in its create_app, or stop the other jobs that use it)"

Result = TypeVar("Result")


class Environment:
    """Used from one event loop. It holds no connection between episodes, so it needs no closing.

    `timeout` bounds each reset and step, and not the wait for a session.
    """

    def __init__(self, address: Address, *, max_sessions: int, timeout: float, shows_errors: bool = False) -> None:
        if max_sessions < 1 or timeout <= 0:
            raise UserError(
                f"An environment needs max_sessions >= 1 and timeout > 0, not {max_sessions} and {timeout}."
            )
        self._address, self._timeout, self._shows_errors = address, timeout, shows_errors
        self.service = Service(f"the environment at {address.url}", _RETRIES, timeout, self._check)
        self._action_schema: dict[str, Any] | None = None  # known once a session has been opened
        self._schema_was_asked = False
        self._slots = asyncio.Semaphore(max_sessions)
        self._head_of_queue = asyncio.Lock()

    def text_to_action(self, text: str) -> dict[str, Any]:
        """The default reading of a model's turn, guided by this server's action schema."""
        return text_to_action(text, self._action_schema)

    async def play(self, reset: Mapping[str, Any], episode: Callable[[Session, Turn], Awaitable[Result]]) -> Result:
        """Gives `episode` a private instance and its first turn. If the server goes away, it starts again."""
        async with self._slots, self._address.client(self._timeout) as http:
            for _ in range(1 + _RETRIES):
                try:
                    session, first = await self.service.call(lambda: self._start(http, reset), patience=None)
                except GaveUp as failure:
                    raise EpisodeFailed(f"The start of an episode in {self.service.name} {failure}") from None
                try:
                    with self.service.held():
                        result = await episode(session, first)
                    self.service.note_reply()
                    return result
                except EnvironmentLost as loss:
                    cause = str(loss)
                    self.service.retried += 1
                finally:
                    await session.close()
        raise EpisodeFailed(f"An episode was started {1 + _RETRIES} times, and each time its server was lost. {cause}")

    async def _check(self) -> None:
        if problem := await health_problem(self._address, self._timeout):
            raise Transient(problem)

    async def _start(self, http: aiohttp.ClientSession, reset: Mapping[str, Any]) -> tuple[Session, Turn]:
        """The model has not acted yet, so trying again is safe."""
        try:
            session = await self._connect(http) or await self._wait_for_room(http)
            try:
                return session, await session.reset(**reset)
            except BaseException:
                await session.close()
                raise
        except asyncio.TimeoutError:
            raise Transient(f"no session was opened within {self._timeout:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Transient(connection_failure(error, self._address.url)) from None
        except (EnvironmentLost, EpisodeFailed, EpisodeTimeout, ReplyTooLarge) as failure:
            raise Transient(str(failure).rstrip(".")) from None

    async def _wait_for_room(self, http: aiohttp.ClientSession) -> Session:
        """Other workers and jobs share the server's capacity, and it has no queue: one waiter at a time asks again."""
        pause = 0.02
        async with self._head_of_queue:
            while (session := await self._connect(http)) is None:
                self.service.note_obstacle(_FULL)
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.5)
            return session

    async def _connect(self, http: aiohttp.ClientSession) -> Session | None:
        """A new session, or None if the server is full."""
        await self._fetch_schema(http)
        socket = await http.ws_connect(f"{self._address.url}/ws", max_msg_size=MOST_REPLY_BYTES)
        session = Session(socket, self._address, self._timeout, self._action_schema, self._shows_errors)
        return session if await session.is_admitted() else None

    async def _fetch_schema(self, http: aiohttp.ClientSession) -> None:
        if self._schema_was_asked:
            return
        async with http.get(f"{self._address.url}/schema") as response:
            # A server need not publish a schema, but a passing failure must not decide how actions are read.
            if response.status != 404:
                response.raise_for_status()
                self._action_schema = json.loads(await read_at_most(response, MOST_REPLY_BYTES)).get("action")
        self._schema_was_asked = True
