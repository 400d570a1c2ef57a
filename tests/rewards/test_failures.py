"""What counts as a failed reward, and that a hung one holds nothing up."""

import asyncio
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import torch

from verl_opd.rewards.failures import RewardFailed, RewardSource

SOURCE, HASTY = RewardSource("The judge", 600), RewardSource("The judge", 0.05)


def call(source, function, is_async=False):
    async def as_async():
        return function()

    return asyncio.run(source.limited(as_async)()) if is_async else source.limited(function)()


@pytest.mark.parametrize(
    "one", [1, True, np.True_, np.float16(1), torch.ones(1), Fraction(1), {"score": 1, "why": None}]
)
def test_any_kind_of_number_is_a_score(one):
    assert SOURCE.score(one) == 1.0 and call(SOURCE, lambda: one) is one


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("result", "said"),
    [
        (None, "None"),
        (math.nan, "nan"),
        (-math.inf, "-inf"),
        (1e39, "1e+39"),
        (10**400, "1000"),
        ("1", "'1'"),
        ([1.0], "[1.0]"),
        (torch.ones(2), "tensor"),
        ({"score": None}, "score=None"),
        ({"score": 1, "acc": math.nan}, "acc=nan"),
        ({"acc": 1}, "a dict without the key 'score'"),
    ],
)
def test_anything_else_fails_by_name(result, said, is_async):
    with pytest.raises(RewardFailed) as failure:
        call(SOURCE, lambda: result, is_async)
    assert str(failure.value).startswith(f"The judge returned {said}")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("error", [KeyError("hint"), SystemExit(3), TimeoutError("its own")])
def test_an_error_fails_by_name(error, is_async):
    def raises():
        raise error

    with pytest.raises(RewardFailed, match=f"The judge raised {type(error).__name__}: {error}"):
        call(SOURCE, raises, is_async)


def test_hung_calls_leave_a_pool_its_threads_and_time_in_its_queue_does_not_count():
    never = threading.Event()
    limited = RewardSource("The judge", 3).limited(lambda hangs: never.wait() if hangs else 1.0)
    with ThreadPoolExecutor(1) as pool:
        hung, last = [pool.submit(limited, hangs) for hangs in (True, False)]
    never.set()
    assert str(hung.exception()) == "The judge took more than trainer.max_reward_seconds=3."
    assert last.result() == 1.0


def test_an_endless_loop_is_ended():
    ended = threading.Event()

    def spins():
        try:
            while True:
                math.sqrt(2)
        finally:
            ended.set()

    with pytest.raises(RewardFailed, match="took more than"):
        call(HASTY, spins)
    assert ended.wait(60)


def test_an_async_reward_that_ignores_its_cancellation_is_not_waited_for():
    async def stubborn():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.Event().wait()

    with pytest.raises(RewardFailed, match="took more than"):
        asyncio.run(HASTY.limited(stubborn)())


def test_a_process_exits_with_a_hung_reward():
    program = "import time; from verl_opd.rewards.failures import *; "
    program += "RewardSource('It', 0.05).limited(time.sleep)(1e6)"
    assert (
        "It took more"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60).stderr
    )
