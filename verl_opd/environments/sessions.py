"""Episodes on an OpenEnv server, one WebSocket session each.

This speaks OpenEnv's protocol itself. OpenEnv's client imports gradio, which would hold up every agent worker's event
loop for seconds, and after a time-out it silently reconnects to a fresh environment.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from verl_opd.environments.health import EnvironmentLost, base_url, check_health, health_problem, require_openenv
from verl_opd.environments.text import describe_rejection, observation_to_text, text_to_action
from verl_opd.errors import UserError

__all__ = [
    "ActionRejected",
    "Environment",
    "EnvironmentLost",
    "EpisodeTimeout",
    "Session",
    "SessionDropped",
    "Turn",
    "check_health",
    "observation_to_text",
    "text_to_action",
]

require_openenv()

_ATTEMPTS_TO_CONNECT = 3
_SECONDS_TO_CLOSE = 2.0
# After these, the server keeps the session open.
_SURVIVABLE_ERRORS = ("VALIDATION_ERROR", "EXECUTION_ERROR", "INVALID_JSON")


class EpisodeTimeout(Exception):
    """The environment did not answer in time. The episode is over; the run may go on."""


class SessionDropped(EpisodeTimeout):
    """The server is healthy but ended this session. As after a time-out, only the episode is lost."""


class ActionRejected(Exception):
    """The action was malformed, or the environment raised on it. The session survives; the text is for the model."""


@dataclass(frozen=True)
class Turn:
    observation: dict[str, Any]
    reward: float  # 0 where the environment gives none
    done: bool


class Environment:
    """An OpenEnv server, used from one event loop. It holds no connection between episodes, so it needs no closing.

    `timeout` bounds each reset and step. Waiting for a session is not bounded by it, but ends in EnvironmentLost once
    the server has had no room at all for this client during `capacity_timeout` seconds.
    """

    def __init__(self, url: str, *, max_sessions: int, timeout: float, capacity_timeout: float = 1800.0) -> None:
        if max_sessions < 1 or timeout <= 0:
            raise UserError(
                f"An environment needs max_sessions >= 1 and timeout > 0, not {max_sessions} and {timeout}."
            )
        self.url = base_url(url)
        self.timeout = timeout
        self.capacity_timeout = capacity_timeout
        self.action_schema: dict[str, Any] | None = None  # known once a session has been opened
        self._schema_was_asked = False
        self._slots = asyncio.Semaphore(max_sessions)
        self._head_of_queue = asyncio.Lock()
        self._open_sessions = 0
        self._last_had_room = 0.0

    def text_to_action(self, text: str) -> dict[str, Any]:
        """The default reading of a model's turn, guided by this server's action schema."""
        return text_to_action(text, self.action_schema)

    @asynccontextmanager
    async def session(self) -> AsyncIterator["Session"]:
        """A private instance of the environment, which is closed however the block ends."""
        async with self._slots, aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=self.timeout)) as http:
            session = await self._connect(http) or await self._wait_for_room(http)
            self._open_sessions += 1
            try:
                yield session
            finally:
                self._open_sessions -= 1
                self._last_had_room = time.monotonic()
                await session.close()

    async def _wait_for_room(self, http: aiohttp.ClientSession) -> "Session":
        """Other workers and jobs share the server's capacity, and it has no queue: one waiter at a time asks again."""
        started, pause = time.monotonic(), 0.02
        async with self._head_of_queue:
            while (session := await self._connect(http)) is None:
                waited = time.monotonic() - max(started, self._last_had_room)
                if self._open_sessions == 0 and waited > self.capacity_timeout:
                    raise EnvironmentLost(
                        f"The environment at {self.url} has had no free session for {self.capacity_timeout:g} s. "
                        "Raise max_concurrent_envs in its create_app, or stop the other jobs that use it."
                    )
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.5)
            return session

    async def _connect(self, http: aiohttp.ClientSession) -> "Session | None":
        """A new session, or None if the server is full. No episode has begun, so trying again is safe."""
        for attempt in range(_ATTEMPTS_TO_CONNECT):
            await asyncio.sleep(0.25 * attempt)
            try:
                await self._fetch_schema(http)
                session = Session(self, await http.ws_connect(f"{self.url}/ws", max_msg_size=0))
                return session if await session.is_admitted() else None
            except asyncio.TimeoutError:
                cause = f"timed out after {self.timeout:g} s"
            except (aiohttp.ClientError, OSError, SessionDropped) as error:
                cause = f"{type(error).__name__}: {error}"
        raise EnvironmentLost(f"No session can be opened on the environment at {self.url} ({cause}). Is it running?")

    async def _fetch_schema(self, http: aiohttp.ClientSession) -> None:
        if self._schema_was_asked:
            return
        async with http.get(f"{self.url}/schema") as response:
            # A server need not publish a schema, but a passing failure must not decide how actions are read.
            if response.status != 404:
                response.raise_for_status()
                self.action_schema = (await response.json()).get("action")
        self._schema_was_asked = True


class Session:
    """One instance of the environment. No message is ever sent twice, and a lost connection is never reopened."""

    def __init__(self, environment: Environment, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._environment = environment
        self._socket = socket
        self._usable = True
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read_replies())

    async def reset(self, /, **kwargs: Any) -> Turn:
        kind, data = await self._exchange({"type": "reset", "data": kwargs})
        if kind == "error":
            raise EnvironmentLost(
                f"The environment at {self._environment.url} failed to reset with {kwargs}: {data.get('message')}. "
                "Check the row's reset arguments."
            )
        return _turn(data)

    async def step(self, action: dict[str, Any]) -> Turn:
        kind, data = await self._exchange({"type": "step", "data": action})
        if kind != "error":
            return _turn(data)
        if data.get("code") in _SURVIVABLE_ERRORS:
            raise ActionRejected(describe_rejection(data, self._environment.action_schema))
        self._usable = False
        raise SessionDropped(f"The environment ended the session: {data.get('message')}")

    async def is_admitted(self) -> bool:
        """A full server accepts the socket too, and only its first message says so. Closes the session if not."""
        admitted = False
        try:
            kind, data = await self._exchange({"type": "state"})
            # An environment may well have no state to report before its first reset.
            admitted = kind != "error" or data.get("code") in _SURVIVABLE_ERRORS
            if not admitted and data.get("code") != "CAPACITY_REACHED":
                raise SessionDropped(data.get("message"))
            return admitted
        finally:
            if not admitted:
                await self.close()

    async def close(self) -> None:
        try:
            with suppress(aiohttp.ClientError, OSError):
                if self._usable:
                    await self._socket.send_json({"type": "close"})
                    # The server hangs up once it has freed the session, so the next episode will find room.
                    await asyncio.wait([self._reader], timeout=_SECONDS_TO_CLOSE)
        finally:
            self._usable = False
            self._reader.cancel()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._socket.close(), _SECONDS_TO_CLOSE)

    async def _read_replies(self) -> None:
        # aiohttp answers pings only while someone reads. uvicorn drops a client that ignores them for 20 s, which
        # is less than a model may take over its turn.
        try:
            async for message in self._socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._replies.put_nowait(message.data)
        finally:
            self._replies.put_nowait(None)

    async def _exchange(self, message: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if not self._usable:
            raise SessionDropped("The session has ended.")
        url, timeout = self._environment.url, self._environment.timeout
        encoded = json.dumps(message, default=_plain)
        # Unless its reply is read, whether for a time-out or a cancellation, it would answer the next message.
        self._usable = False
        try:
            reply = await asyncio.wait_for(self._send_and_receive(encoded), timeout)
        except asyncio.TimeoutError:
            raise EpisodeTimeout(f"The environment at {url} took over {timeout:g} s for a {message['type']}.") from None
        if reply is None:
            problem = await health_problem(url, timeout)
            if problem is None:
                raise SessionDropped(f"The environment at {url} closed the connection.")
            raise EnvironmentLost(f"The environment at {url} went away during an episode ({problem}). Restart it.")
        self._usable = True
        decoded = json.loads(reply)
        return decoded["type"], decoded["data"]

    async def _send_and_receive(self, encoded: str) -> str | None:
        # A server that has hung up may have said why first.
        with suppress(aiohttp.ClientError, OSError):
            await self._socket.send_str(encoded)
        return await self._replies.get()


def _turn(data: dict[str, Any]) -> Turn:
    return Turn(data.get("observation") or {}, float(data.get("reward") or 0.0), bool(data.get("done")))


def _plain(value: Any) -> Any:
    """Rows read from parquet hold numpy arrays and scalars."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UserError(f"An environment takes JSON values only, and {value!r} is a {type(value).__name__}.")
