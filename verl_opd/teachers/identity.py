"""Notices that the server at a teacher's URL has become another model, before any reply of that model is used."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from verl_opd.services.service import GaveUp, Service, Transient
from verl_opd.teachers.connection import RequestRefused, TeacherConnection
from verl_opd.teachers.routes import Question, Route
from verl_opd.teachers.served_models import is_same_name, list_models

Result = TypeVar("Result")

# In nats, for the probe's median token. Other bf16 kernels move it by about 0.05, and instruction tuning by 0.5.
_SAME_WEIGHTS = 0.25
_MOST_ASKS = 5


@dataclass(frozen=True)
class Identity:
    name: str  # under which the server knows the model
    weights: str | None  # where they are, on the server's machine
    probe_ids: list[int] | None = None  # None if the server would not score them
    probe_scores: list[float] | None = None

    def difference(self, earlier: "Identity") -> str | None:
        if self.name != earlier.name or not is_same_name(self.weights or "", earlier.weights or ""):
            return f"it now serves {self.weights or self.name}, not {earlier.weights or earlier.name}"
        if not (self.probe_scores and earlier.probe_scores and self.probe_ids == earlier.probe_ids):
            return None
        if (moved := np.median(np.abs(np.subtract(self.probe_scores, earlier.probe_scores)))) <= _SAME_WEIGHTS:
            return None
        return (
            f"it now serves other weights under the name {self.name}: its log-probs of a fixed text have moved by "
            f"{moved:.2g}, and rounding explains up to {_SAME_WEIGHTS}"
        )


class IdentityWatch:
    """A reply is used only once a check that began after its arrival has found the same model."""

    def __init__(self, connection: TeacherConnection, identity: Identity, route: Route, probe: Question) -> None:
        self._connection, self._identity, self._route, self._probe = connection, identity, route, probe
        self._swaps_seen, self._is_swapped = 0, False
        self._checks_begun = self._last_passed = 0
        self._turn = asyncio.Lock()

    async def check_name(self) -> None:
        """It does not queue behind the server's work. SGLang answers with whatever it holds, under any name."""
        try:
            _, models = await list_models(self._connection)
        except RequestRefused as refusal:
            raise Transient(f"it {refusal.cause_text}") from None
        model = next((each for each in models if each.id == self._identity.name), models[0])
        self._require_same(Identity(model.id, model.root))

    async def check(self) -> None:
        await self.check_name()
        if self._identity.probe_scores:
            self._require_same(replace(self._identity, probe_scores=await self.score_probe()))
        # The way back counts too: a request that was sent in between may have met the other model.
        self._swaps_seen, self._is_swapped = self._swaps_seen + self._is_swapped, False

    async def score_probe(self) -> list[float]:
        try:
            reply = self._route.read(self._probe, await self._route.fetch(self._connection, self._probe))
        except RequestRefused as refusal:
            raise Transient(f"it {refusal.cause_text}") from None
        return list(reply.token_log_probs.tolist())

    def _require_same(self, found: Identity) -> None:
        if difference := found.difference(self._identity):
            self._swaps_seen, self._is_swapped = self._swaps_seen + 1, True
            raise Transient(difference)

    async def stamped(self, attempt: Awaitable[Result]) -> tuple[Result, int]:
        """Its result, and how many swaps had been seen when it was sent."""
        swaps_seen = self._swaps_seen
        return await attempt, swaps_seen

    async def confirmed(self, service: Service, request: Callable[[], Awaitable[tuple[Result, int]]]) -> Result:
        """`request` gives a `stamped` attempt. After a swap, it is made again once the right model is back."""
        for _ in range(_MOST_ASKS):
            result, swaps_seen = await request()
            await self._pass_a_new_check(service)
            if swaps_seen == self._swaps_seen:
                return result
        raise GaveUp(
            f"was answered {_MOST_ASKS} times, and each time another model was seen at that address. "
            "Have every replica behind it serve the same weights"
        )

    async def _pass_a_new_check(self, service: Service) -> None:
        """The replies that arrive during one check share the next, so a busy server gets few."""
        too_early = self._checks_begun
        async with self._turn:
            if self._last_passed <= too_early:
                self._checks_begun += 1
                await service.call(self.check)
                self._last_passed = self._checks_begun
