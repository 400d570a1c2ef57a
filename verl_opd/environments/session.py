"""One episode on an OpenEnv server, over one WebSocket.

This speaks OpenEnv's protocol itself. OpenEnv's client imports gradio, which would hold up every agent worker's event
loop for seconds, and after a time-out it silently reconnects to a fresh environment.
"""

import asyncio
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from verl_opd.environments.failures import ActionRejected, EnvironmentLost, EpisodeFailed, EpisodeTimeout
from verl_opd.environments.health import Address, health_problem
from verl_opd.environments.text import describe_rejection
from verl_opd.errors import UserError

MOST_REPLY_BYTES = 64 * 2**20
_SECONDS_TO_CLOSE = 2.0
_RAISED = "EXECUTION_ERROR"
# After these, the server keeps the session open.
_SURVIVABLE_ERRORS = ("VALIDATION_ERROR", "INVALID_JSON", _RAISED)


@dataclass(frozen=True)
class Turn:
    observation: dict[str, Any]
    reward: float | None  # NaN for what is no number
    done: bool


class Session:
    """One instance of the environment. No message is ever sent twice, and a lost connection is never reopened."""

    def __init__(
        self,
        socket: aiohttp.ClientWebSocketResponse,
        address: Address,
        timeout: float,
        action_schema: dict[str, Any] | None,
        shows_errors: bool,
    ) -> None:
        self._socket, self._address, self._timeout = socket, address, timeout
        self._action_schema, self._shows_errors = action_schema, shows_errors
        self._usable = True
        self._hang_up = "closed the connection"
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read_replies())

    async def reset(self, /, **kwargs: Any) -> Turn:
        kind, data = await self._exchange({"type": "reset", "data": kwargs})
        if kind == "error":
            raise EpisodeFailed(
                f"The environment failed to reset with {kwargs}: {self._message(data)}. "
                "Check the row's reset arguments."
            )
        return _turn(data)

    async def step(self, action: dict[str, Any]) -> Turn:
        kind, data = await self._exchange({"type": "step", "data": action})
        if kind != "error":
            return _turn(data)
        if data.get("code") == _RAISED and not self._shows_errors:
            raise EpisodeFailed(
                f"The environment at {self._address.url} raised an error in a step: {self._message(data)}. "
                "If that is how it rejects a move, set openenv.show_errors=true."
            )
        if data.get("code") in _SURVIVABLE_ERRORS:
            raise ActionRejected(self._address.without_secrets(describe_rejection(data, self._action_schema)))
        self._usable = False
        raise EpisodeFailed(f"The environment at {self._address.url} ended the session: {self._message(data)}.")

    async def is_admitted(self) -> bool:
        """A full server accepts the socket too, and only its first message says so. Closes the session if not."""
        admitted = False
        try:
            kind, data = await self._exchange({"type": "state"})
            # An environment may well have no state to report before its first reset.
            admitted = kind != "error" or data.get("code") in _SURVIVABLE_ERRORS
            if not admitted and data.get("code") != "CAPACITY_REACHED":
                raise EpisodeFailed(f"The environment opened no session: {self._message(data)}.")
            return admitted
        finally:
            if not admitted:
                await self.close()

    def _message(self, error: dict[str, Any]) -> str:
        return self._address.without_secrets(error.get("message")).rstrip(".")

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
                elif getattr(message.data, "code", None) == aiohttp.WSCloseCode.MESSAGE_TOO_BIG:
                    self._hang_up = f"sent a reply of more than {MOST_REPLY_BYTES // 2**20} MiB"
        finally:
            self._replies.put_nowait(None)

    async def _exchange(self, message: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if not self._usable:
            raise EpisodeFailed("The session has ended.")
        encoded = json.dumps(message, default=_plain)
        # Unless its reply is read, whether for a time-out or a cancellation, it would answer the next message.
        self._usable = False
        try:
            reply = await asyncio.wait_for(self._send_and_receive(encoded), self._timeout)
        except asyncio.TimeoutError:
            raise await self._blame(EpisodeTimeout, f"took over {self._timeout:g} s for a {message['type']}") from None
        if reply is None:
            raise await self._blame(EpisodeFailed, self._hang_up)
        self._usable = True
        decoded = json.loads(reply)
        return decoded["type"], decoded["data"]

    async def _blame(self, failure: type[Exception], what: str) -> Exception:
        """`failure` if the server is healthy, and so only this episode is to blame."""
        if problem := await health_problem(self._address, self._timeout):
            return EnvironmentLost(f"The environment at {self._address.url} went away during an episode ({problem}).")
        return failure(f"The environment at {self._address.url} {what}.")

    async def _send_and_receive(self, encoded: str) -> str | None:
        # A server that has hung up may have said why first.
        with suppress(aiohttp.ClientError, OSError):
            await self._socket.send_str(encoded)
        return await self._replies.get()


def _turn(data: dict[str, Any]) -> Turn:
    if (reward := data.get("reward")) is not None:
        reward = float(reward) if isinstance(reward, int | float) else math.nan
    return Turn(data.get("observation") or {}, reward, bool(data.get("done")))


def _plain(value: Any) -> Any:
    """Rows read from parquet hold numpy arrays and scalars."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UserError(f"An environment takes JSON values only, and {value!r} is a {type(value).__name__}.")
