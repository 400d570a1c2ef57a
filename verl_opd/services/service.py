"""Retries that tell a request's own failure from its server's outage.

After a failure, or a long silence, the server is sent a tiny request: the check. If it answers that, the failure was
the request's own, and costs one of its retries. If not, the server is away or busy, and every request waits for it at
no cost. Nothing here ends that wait: `outages.OutageWatch` does, which sees the requests of all workers.
"""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0
_LONGEST_SECONDS_BETWEEN_CHECKS = 3.0

Result = TypeVar("Result")


class Transient(Exception):
    """A failure after which it is safe and sensible to try again."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class GaveUp(Exception):
    """The message continues a sentence that names the service."""


@dataclass(frozen=True)
class Status:
    """How a service looks from one worker."""

    name: str
    since_reply: float  # seconds since its last good reply
    waited: float | None  # seconds for which some request has been waiting; None if none is
    cause: str | None  # of the latest failure since that reply
    is_away: bool  # the check has failed, which being busy would not explain


class Service:
    """One server, as the requests of one event loop see it. With no `check`, each failure is the request's own."""

    def __init__(self, name: str, retries: int, timeout: float, check: Callable[[], Awaitable[Any]] | None) -> None:
        self.name, self._retries, self._timeout, self._check = name, retries, timeout, check
        self.retried = 0
        self._checking: asyncio.Task[None] | None = None
        self._failed_checks = 0
        self._is_away = False
        self._callers = self._holders = 0
        self._waiting_since, self._last_reply = 0.0, -math.inf
        self._cause: str | None = None

    def status(self) -> Status:
        now = _now()
        since_reply = 0.0 if self._holders else now - self._last_reply
        waited = now - self._waiting_since if self._callers else None
        return Status(self.name, since_reply, waited, self._cause, self._is_away)

    def note_reply(self) -> None:
        self._last_reply, self._cause = _now(), None

    def note_obstacle(self, cause: str) -> None:
        self._cause = cause

    @contextmanager
    def held(self) -> Iterator[None]:
        """While a session is open, silence means only that the model is thinking."""
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1

    async def call(self, attempt: Callable[[], Awaitable[Result]], patience: float | None = 1.0) -> Result:
        """An attempt may take `patience` times the time-out. With None, it keeps time itself."""
        with self._waiting():
            failures = 0
            while True:
                if self._is_away:
                    await self._until_it_answers()
                failed_checks = self._failed_checks
                try:
                    result = await (attempt() if patience is None else self._timed(attempt(), patience * self._timeout))
                except Transient as failure:
                    cause, retry_after = str(failure), failure.retry_after
                else:
                    self.note_reply()
                    return result
                if not self._is_away:  # or else the check's cause says more
                    self._cause = cause
                await self._until_it_answers()
                if self._failed_checks == failed_checks:
                    failures += 1
                    if failures > self._retries:
                        raise GaveUp(f"failed {'once' if failures == 1 else f'{failures} times in a row'}: {cause}")
                await asyncio.sleep(min(max(retry_after, _pause(failures)), _LONGEST_PAUSE_SECONDS))
                self.retried += 1

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        if not self._callers:
            self._waiting_since = _now()
        self._callers += 1
        try:
            yield
        finally:
            self._callers -= 1
            if not self._callers and self._checking:
                self._checking.cancel()
                self._checking = None

    async def _timed(self, attempt: Awaitable[Result], seconds: float) -> Result:
        """The check queues behind the server's other work, so a late reply is lost only if the check overtakes it."""
        reply = asyncio.ensure_future(attempt)
        try:
            await asyncio.wait([reply], timeout=seconds)
            if not reply.done() and self._check:
                await asyncio.wait([reply, self._shared_check()], return_when=asyncio.FIRST_COMPLETED)
            if not reply.done():
                raise Transient(f"timed out after {seconds:g} s")
            return reply.result()
        finally:
            reply.cancel()

    async def _until_it_answers(self) -> None:
        if self._check:
            await asyncio.shield(self._shared_check())

    def _shared_check(self) -> "asyncio.Task[None]":
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check_until_it_answers())
        return self._checking

    async def _check_until_it_answers(self) -> None:
        assert self._check
        failures = 0
        while True:
            try:
                await asyncio.wait_for(self._check(), min(self._timeout, _LONGEST_PAUSE_SECONDS))
                self._is_away = False
                return
            except asyncio.TimeoutError:
                self._cause = "it does not answer"
            except Transient as failure:
                self._is_away, self._cause = True, str(failure)
            self._failed_checks += 1
            failures += 1
            await asyncio.sleep(min(_pause(failures), _LONGEST_SECONDS_BETWEEN_CHECKS))


def _pause(failures: int) -> float:
    """Jitter keeps requests that failed together from coming back together."""
    return FIRST_PAUSE_SECONDS * 2 ** (min(failures, 10) - 1) * random.SystemRandom().uniform(0.5, 1.0)


def _now() -> float:
    return asyncio.get_running_loop().time()
