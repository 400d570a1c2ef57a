"""A whole step of the published recipe at the default settings, on a clock that jumps over every wait."""

import asyncio
import random
import selectors
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.configs import config_with
from verl_opd.config.spec import teacher_limits_of
from verl_opd.errors import UserError
from verl_opd.services.outages import OutageWatch
from verl_opd.services.service import Service, Transient
from verl_opd.teachers.client import ScoringClient
from verl_opd.teachers.reply import TeacherError
from verl_opd.teachers.trials import PROBE_IDS

PROMPT, RESPONSE, SAMPLES = np.zeros(1024, int), np.zeros(19456, int), 512
CHECK = len(PROBE_IDS)  # tokens
SLOWEST_ROUTE = 1580  # tokens a second


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        selector, self.now = selectors.SelectSelector(), 0.0
        selector.select = lambda timeout: setattr(self, "now", self.now + timeout) or []
        super().__init__(selector)

    def time(self):
        return self.now


def now():
    return asyncio.get_running_loop().time()


class Server:
    """Works through one queue. `fault(tokens)` is None, "away", "hung" or "fails"."""

    def __init__(self, rate=SLOWEST_ROUTE, fault=lambda tokens: None):
        self.rate, self.fault, self.queue = rate, fault, asyncio.Lock()
        self.tokens = self.peak_tokens = 0

    async def answer(self, tokens):
        self.tokens += tokens
        self.peak_tokens = max(self.peak_tokens, self.tokens)
        try:
            await self._suffer(tokens)
            async with self.queue:
                await asyncio.sleep(tokens / self.rate)
            await self._suffer(tokens)
        finally:
            self.tokens -= tokens

    async def _suffer(self, tokens):
        if (fault := self.fault(tokens)) == "hung":
            await asyncio.Event().wait()
        if fault:
            raise Transient(fault)


class Client(ScoringClient):
    async def _ask(self, prompt, response, media):
        await self.server.answer(len(prompt) + len(response))

    async def _ask_for_chosen(self, prompt, response, chosen, media):
        await self._ask(prompt, response, media)


def step(server, workers=8, samples=SAMPLES, *overrides):
    """As the agent workers ask and the trainer watches."""
    config = config_with("algorithm=opd", f"actor_rollout_ref.rollout.agent.num_workers={workers}", *overrides)
    outcome = SimpleNamespace(said=[], stop=None)

    async def run():
        clients = [Client("the teacher", 10, 64, teacher_limits_of(config)) for _ in range(workers)]
        for client in clients:
            client.server = server
        asked = [clients[number % workers].score(PROMPT, RESPONSE) for number in range(samples)]
        scoring = asyncio.gather(*asked, return_exceptions=True)
        watch = OutageWatch(config.trainer.max_outage_seconds, outcome.said.append)
        try:
            while not (await asyncio.wait([scoring], timeout=1))[0]:
                watch.look(client.service.status() for client in clients)
            outcome.failures = [result for result in scoring.result() if result]
        except UserError as error:
            outcome.stop = str(error)
        outcome.seconds, outcome.retried = now(), sum(client.service.retried for client in clients)
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    loop = JumpingLoop()
    loop.run_until_complete(run())
    loop.close()
    return outcome


@pytest.mark.parametrize(("workers", "rate"), [(1, SLOWEST_ROUTE), (8, SLOWEST_ROUTE), (64, SLOWEST_ROUTE), (8, 400)])
def test_a_long_queue_is_no_time_out_and_keeps_the_server_busy(workers, rate):
    server = Server(rate)
    outcome = step(server, workers)
    assert (outcome.stop, outcome.failures, outcome.retried, outcome.said) == (None, [], 0, [])
    assert outcome.seconds == pytest.approx(SAMPLES * 20480 / rate, rel=0.01)
    assert server.peak_tokens <= max(262_144, workers * (20_480 + CHECK))


@pytest.mark.parametrize("seed", range(4))
def test_an_outage_within_the_deadline_costs_no_sample_and_is_told(seed):
    rng = random.Random(seed)
    start, length, fault = rng.uniform(20, 200), rng.uniform(60, 500), ["away", "hung"][seed % 2]
    server = Server(fault=lambda tokens: fault if start < now() < start + length else None)
    outcome = step(server, 8, 64, "distillation.teacher_requests.retries=0" if fault == "away" else "data.seed=0")
    assert (outcome.stop, outcome.failures) == (None, [])
    assert outcome.said[0].startswith("Waiting for the teacher") and "At 600 s the run saves" in outcome.said[0]
    assert outcome.said[-1] == "The wait for the teacher is over."


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda tokens: "away", "away"),
        (lambda tokens: "hung", "it does not answer"),
        (lambda tokens: "hung" if tokens > CHECK else None, "timed out after 300 s"),
    ],
    ids=["away", "hung", "hung on all but the check"],
)
def test_a_lasting_outage_stops_the_step_at_the_deadline(fault, cause):
    outcome = step(Server(fault=lambda tokens: fault(tokens) if now() > 100 else None))
    assert f"no usable reply from the teacher for 600 s: {cause}" in outcome.stop
    assert 600 < outcome.seconds <= 701 and 9 <= len(outcome.said) <= 11


def test_a_late_failure_does_not_hide_why_the_server_is_away():
    async def fails(cause, after=0):
        await asyncio.sleep(after)
        raise Transient(cause)

    async def cause_after_both():
        service = Service("the teacher", 4, 300, lambda: fails("it serves another model"))
        calls = [asyncio.create_task(service.call(partial(fails, "broken off", after))) for after in (0, 0.1)]
        await asyncio.sleep(0.2)  # the second check is yet to come
        cause = service.status().cause
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        return cause

    with closing(JumpingLoop()) as loop:
        assert loop.run_until_complete(cause_after_both()) == "it serves another model"


def test_a_sample_that_fails_on_a_sound_server_uses_up_its_retries():
    outcome = step(Server(fault=lambda tokens: "fails" if tokens > CHECK else None), 8, 2)
    assert [type(failure) for failure in outcome.failures] == [TeacherError] * 2 and outcome.retried == 8
    assert str(outcome.failures[0]) == "A request to the teacher failed 5 times in a row: fails"
