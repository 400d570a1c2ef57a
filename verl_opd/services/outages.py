"""The one deadline for a server that gives no reply, and what the user is told until then."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from verl_opd.errors import UserError
from verl_opd.services.service import Service, Status

DEADLINE_KEY = "trainer.max_outage_seconds"
# As shares of the deadline: when a server that is away is first told of, and how often any wait is.
_FIRST_NOTICE, _NEXT_NOTICE = 1 / 120, 1 / 10
_SECONDS_BETWEEN_LOOKS = 1.0


class OutageWatch:
    def __init__(self, deadline: float, say: Callable[[str], None]) -> None:
        self._deadline, self._say = deadline, say
        self._told: dict[str, float] = {}  # by service, the seconds of its wait that were last told

    def look(self, statuses: Iterable[Status]) -> None:
        """Takes every worker's view: a reply to any of them shows that the server is working through its queue."""
        by_name: dict[str, list[Status]] = {}
        for status in statuses:
            by_name.setdefault(status.name, []).append(status)
        for name, views in by_name.items():
            waiting = [view for view in views if view.waited is not None]
            silence = min(min(view.since_reply for view in views), max(view.waited or 0.0 for view in views))
            cause = next((view.cause for view in waiting if view.cause), None)
            self._judge(name, silence, cause, any(view.is_away for view in waiting))

    def _judge(self, name: str, silence: float, cause: str | None, is_away: bool) -> None:
        why = f": {cause}" if cause else ""
        if silence >= self._deadline:
            raise UserError(
                f"There has been no usable reply from {name} for {self._deadline:g} s{why}. Restart it; "
                f"or, if it needs longer, raise {DEADLINE_KEY}."
            )
        if silence < self._told.get(name, 0.0):
            del self._told[name]
            self._say(f"The wait for {name} is over.")
        share = _FIRST_NOTICE if is_away and name not in self._told else _NEXT_NOTICE
        if silence >= self._told.get(name, 0.0) + share * self._deadline:
            self._told[name] = silence
            self._say(
                f"Waiting for {name}, with no usable reply for {silence:.0f} s{why}. "
                f"At {self._deadline:g} s the run saves and stops."
            )


async def watch_for_outages(services: Sequence[Service], deadline: float, say: Callable[[str], None]) -> None:
    """For the servers that one process calls. It ends only by raising."""
    watch = OutageWatch(deadline, say)
    while True:
        watch.look([service.status() for service in services])
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)


async def until_one_fails(
    work: Sequence[Coroutine[Any, Any, None]], watchers: Sequence[Coroutine[Any, Any, None]] = ()
) -> None:
    """Or until the work is done. Python 3.10 has no TaskGroup."""
    working, watching = (list(map(asyncio.ensure_future, each)) for each in (work, watchers))
    ends: list[asyncio.Future[Any]] = [asyncio.gather(*working), *watching]
    try:
        await next(asyncio.as_completed(ends))
    finally:
        for task in working + watching:
            task.cancel()
        await asyncio.gather(*working, *ends, return_exceptions=True)
