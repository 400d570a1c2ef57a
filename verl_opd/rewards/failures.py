"""What counts as a failed reward: an error, no result in time, or a result that is no finite number."""

import asyncio
import ctypes
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from verl_opd.errors import UserError, first_line, original_error

_LARGEST = 3.4e38  # verl stores rewards in fp32
Function = Callable[..., Any]


class RewardFailed(UserError):
    """One answer has no reward. It is counted and left out, and the run may go on."""


@dataclass(frozen=True)
class RewardSource:
    """Whatever gives a reward, by the name that messages call it."""

    name: str
    max_seconds: float
    lets_through: tuple[type[BaseException], ...] = ()  # errors that are not one answer's failure

    def failure(self, what: str) -> RewardFailed:
        return RewardFailed(f"{self.name} {what}.")

    def too_slow(self) -> RewardFailed:
        return self.failure(f"took more than trainer.max_reward_seconds={self.max_seconds:g}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """A reward that runs a model's code may meet its `sys.exit`."""
        try:
            yield
        except self.lets_through:
            raise
        except (Exception, SystemExit) as remote:
            error = original_error(remote)
            if isinstance(error, RewardFailed):
                raise error from error.__cause__
            raise self.failure(f"raised {type(error).__name__}: {first_line(error):.300}") from remote

    def number(self, value: Any, key: str | None = None) -> float:
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if not isinstance(value, str | bytes) and math.fabs(value) <= _LARGEST:
                return float(value)
        raise self.failure(f"returned {f'{key}=' if key else ''}{value!r:.80}, which is not a finite number")

    def score(self, result: Any) -> float:
        """Of a number or a dict. Validation ranks by a dict's `acc`, so that must be a number too."""
        if not isinstance(result, Mapping):
            return self.number(result)
        if "score" not in result:
            raise self.failure(f"returned a dict without the key 'score': {result!r:.80}")
        score = self.number(result["score"], "score")
        self.number(result.get("acc", score), "acc")
        return score

    def limited(self, function: Function, gives_score: bool = True) -> Function:
        """`function`, async if that is, but raising RewardFailed. The clock starts with the call, not in a queue."""

        def checked(result: Any) -> Any:
            if gives_score:
                self.score(result)
            return result

        def call(*arguments: Any, **options: Any) -> Any:
            with self.blamed():
                return checked(self._in_new_thread(lambda: function(*arguments, **options)))

        async def call_async(*arguments: Any, **options: Any) -> Any:
            return checked(await self.awaited(lambda: function(*arguments, **options)))

        return call_async if inspect.iscoroutinefunction(function) else call

    async def awaited(self, work: Callable[[], Any]) -> Any:
        """`asyncio.wait_for` would wait for a function that ignores its cancellation."""

        async def blamed_work() -> Any:
            with self.blamed():
                return await work()

        task = asyncio.ensure_future(blamed_work())
        try:
            await asyncio.wait([task], timeout=self.max_seconds)
            if not task.done():
                raise self.too_slow()
            if task.cancelled():
                raise self.failure("was cancelled")
            return task.result()
        finally:
            task.cancel()

    def _in_new_thread(self, work: Callable[[], Any]) -> Any:
        """A call that hangs must neither use up a pool's threads, nor keep its process from exiting."""
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        if not wait([outcome], min(self.max_seconds, threading.TIMEOUT_MAX)).done:
            # An endless loop would slow every later reward. The thread ends at its next line of Python.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
            raise self.too_slow()
        return outcome.result()
