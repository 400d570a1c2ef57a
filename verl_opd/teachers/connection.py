"""HTTP to a teacher server: bounded concurrency, time-outs, retries, and the API key."""

import asyncio
import json
import os
import random
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from verl_opd.teachers.reply import TeacherError

API_KEY_VARIABLE = "VERL_OPD_TEACHER_API_KEY"
FIRST_BACK_OFF_SECONDS = 0.5
LONGEST_BACK_OFF_SECONDS = 30.0

Parsed = TypeVar("Parsed")


class RequestRefused(TeacherError):
    """The server understood the request and said no, so sending it again is pointless."""


class _TransientFailure(Exception):
    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class TeacherConnection:
    """Requests to one server. Cheap to make and to pickle: sockets are opened on first use."""

    def __init__(self, url: str, *, max_concurrency: int, timeout: float, retries: int) -> None:
        if max_concurrency < 1 or timeout <= 0 or retries < 0:
            raise TeacherError(
                "A teacher server needs max_concurrency >= 1, timeout > 0 and retries >= 0, "
                f"not {max_concurrency}, {timeout} and {retries}."
            )
        self.url = _base_url(url)
        self.max_concurrency = max_concurrency
        self.timeout = timeout
        self.retries = retries
        self.retried = 0
        self._opened: tuple[asyncio.AbstractEventLoop, aiohttp.ClientSession, asyncio.Semaphore] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None}

    async def request(self, path: str, payload: dict[str, Any] | None, parse: Callable[[Any], Parsed]) -> Parsed:
        """POST the payload, or GET without one. A reply on which `parse` raises TeacherError is asked for again."""
        session, slots = self._open()
        back_off = FIRST_BACK_OFF_SECONDS
        for attempt in range(self.retries + 1):
            try:
                # The time-out starts inside, so waiting for a slot does not count against it.
                async with slots:
                    body = await self._send(session, path, payload)
                    return await asyncio.to_thread(_decode, body, parse)
            except _TransientFailure as failure:
                cause, retry_after = _without_key(str(failure)), failure.retry_after
            if attempt < self.retries:
                self.retried += 1
                # Jitter keeps requests that failed together from coming back together.
                pause = max(retry_after, back_off * random.SystemRandom().uniform(0.5, 1.0))
                await asyncio.sleep(min(pause, LONGEST_BACK_OFF_SECONDS))
                back_off *= 2
        tries = "once" if self.retries == 0 else f"{self.retries + 1} times in a row"
        raise TeacherError(f"The teacher at {self.url} failed {tries}: {cause}")

    async def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            await opened[1].close()

    def _open(self) -> tuple[aiohttp.ClientSession, asyncio.Semaphore]:
        loop = asyncio.get_running_loop()
        if self._opened is None or self._opened[0] is not loop:
            # Servers drop an idle connection after 5 s. Letting go first avoids writing to one that is closing.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
            session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=self.timeout))
            self._opened = loop, session, asyncio.Semaphore(self.max_concurrency)
        return self._opened[1:]

    async def _send(self, session: aiohttp.ClientSession, path: str, payload: dict[str, Any] | None) -> bytes:
        method = "GET" if payload is None else "POST"
        try:
            async with session.request(
                method, self.url + path, json=payload, headers=_headers(), allow_redirects=False
            ) as response:
                body = await response.read()
        except asyncio.TimeoutError:
            raise _TransientFailure(f"timed out after {self.timeout:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            # Not chained, since aiohttp's errors carry the request's headers.
            raise _TransientFailure(f"the connection failed ({type(error).__name__}: {error})") from None

        if response.status == 200:
            return body
        cause = f"HTTP {response.status}: {_error_text(body)}"
        if response.status in (408, 429) or response.status >= 500:
            retry_after = response.headers.get("Retry-After", "")
            raise _TransientFailure(cause, float(retry_after) if retry_after.isdecimal() else 0.0)
        if response.status in (401, 403):
            cause += f". Set {API_KEY_VARIABLE} to the server's --api-key."
        elif 300 <= response.status < 400:
            cause = f"HTTP {response.status}. Redirects are not followed, to protect the API key: give the final URL."
        raise RequestRefused(f"The teacher at {self.url} refused {method} {path} with {cause}")


def _base_url(url: str) -> str:
    if "@" in url or "?" in url:
        # The URL is not repeated, since it may hold a secret.
        raise TeacherError(f"A teacher's url cannot hold a password or a query. Put the API key in {API_KEY_VARIABLE}.")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise TeacherError(f"The teacher's url {url!r} is not a server's address. Write it like http://host:8000.")
    return url.rstrip("/").removesuffix("/v1")


def _api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def _headers() -> dict[str, str]:
    key = _api_key()
    if not (key.isascii() and key.isprintable()):
        raise TeacherError(f"{API_KEY_VARIABLE} holds a line break or another character that HTTP cannot carry.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _without_key(text: str) -> str:
    """Some gateways quote a rejected key in their answer."""
    key = _api_key()
    return text.replace(key, "***") if key else text


def _error_text(body: bytes) -> str:
    text = body.decode(errors="replace")
    try:
        detail = json.loads(text)
    except ValueError:
        detail = text
    for field in ("error", "message"):
        if isinstance(detail, dict):
            detail = detail.get(field, detail)
    return " ".join(_without_key(str(detail)).split())[:400].rstrip(".")


def _decode(body: bytes, parse: Callable[[Any], Parsed]) -> Parsed:
    try:
        # A long reply is over 100 MB. The C decoder would hold the GIL throughout, and so stall the event loop even
        # from this thread; each call of a Python hook is a chance to hand the GIL over.
        decoded = json.loads(body, object_hook=lambda item: item)
    except ValueError:
        raise _TransientFailure("the reply is not JSON") from None
    try:
        return parse(decoded)
    except TeacherError as error:
        raise _TransientFailure(str(error)) from None
