import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

pytest.importorskip("openenv")

from tests.support.environments import read_stats, reward_for, serve_test_environment
from verl_opd.environments.sessions import (
    ActionRejected,
    Environment,
    EnvironmentLost,
    EpisodeTimeout,
    SessionDropped,
    Turn,
    check_health,
    observation_to_text,
)

CAPACITY = 16


@pytest.fixture(scope="module")
def shared_server():
    with serve_test_environment(CAPACITY) as url:
        yield url


@pytest.fixture
def url(shared_server):
    read_stats(shared_server, clear=True)
    yield shared_server
    # However a test's episodes ended, their sessions must be freed.
    asyncio.run(until(shared_server, open=0))


async def until(url, **expected):
    deadline = time.monotonic() + 10
    while not expected.items() <= (stats := read_stats(url)).items():
        assert time.monotonic() < deadline, stats
        await asyncio.sleep(0.02)


async def play(environment, **reset):
    async with environment.session() as session:
        turns = [await session.reset(**reset)]
        while not turns[-1].done:
            turns.append(await session.step(environment.text_to_action("go")))
    return turns


def play_together(environments, **reset):
    async def run():
        return await asyncio.gather(*(play(environment, **reset) for environment in environments))

    return asyncio.run(run())


def test_episode_gives_observations_rewards_and_an_end(url):
    [turns] = play_together([Environment(url, max_sessions=1, timeout=10)], turns=np.int64(3), start="hello")

    assert [observation_to_text(turn.observation) for turn in turns] == ["hello", "turn 1", "turn 2", "turn 3"]
    assert [turn.reward for turn in turns] == [0.0] + [reward_for("go") / 3] * 3
    assert [turn.done for turn in turns] == [False, False, False, True]
    assert read_stats(url)["open"] == 0


def test_sixteen_slow_episodes_overlap(url):
    play_together([Environment(url, max_sessions=16, timeout=10)] * 16, delay=0.5)
    assert read_stats(url)["peak"] == 16


def test_max_sessions_bounds_the_open_sessions(url):
    play_together([Environment(url, max_sessions=3, timeout=10)] * 9, delay=0.1)
    assert (read_stats(url)["peak"], read_stats(url)["resets"]) == (3, 9)


def test_workers_that_together_exceed_the_capacity_wait_their_turn(url):
    workers = [Environment(url, max_sessions=16, timeout=10) for _ in range(3)]
    episodes = play_together(workers * 16, delay=0.2)

    assert [len(turns) for turns in episodes] == [3] * 48
    assert (read_stats(url)["peak"], read_stats(url)["steps"]) == (CAPACITY, 96)


def test_server_that_stays_full_is_a_named_stop(url):
    async def run():
        other_job = Environment(url, max_sessions=CAPACITY, timeout=10)
        release = asyncio.Event()

        async def hold():
            async with other_job.session():
                await release.wait()

        holders = asyncio.gather(*(hold() for _ in range(CAPACITY)))
        await until(url, open=CAPACITY)
        with pytest.raises(EnvironmentLost, match="max_concurrent_envs"):
            await play(Environment(url, max_sessions=1, timeout=10, capacity_timeout=0.2))
        release.set()
        await holders

    asyncio.run(run())


def test_session_survives_rejected_actions(url):
    async def run():
        async with Environment(url, max_sessions=1, timeout=10).session() as session:
            await session.reset(turns=1)
            with pytest.raises(ActionRejected, match="text: Field required"):
                await session.step({"wrong": 1})
            assert (await session.step({"text": "go"})).done
            with pytest.raises(ActionRejected, match="the episode is over"):
                await session.step({"text": "go"})

    asyncio.run(run())


def test_failed_reset_names_its_arguments(url):
    with pytest.raises(EnvironmentLost, match="'turns': 0}: turns must be positive"):
        play_together([Environment(url, max_sessions=1, timeout=10)], turns=0)


def test_time_out_ends_the_episode_and_the_step_is_not_repeated(url):
    async def run():
        environment = Environment(url, max_sessions=1, timeout=1)
        async with environment.session() as session:
            await session.reset(delay=2)
            with pytest.raises(EpisodeTimeout, match="over 1 s for a step"):
                await session.step({"text": "go"})
            with pytest.raises(EpisodeTimeout, match="has ended"):
                await session.step({"text": "go"})
        assert read_stats(url)["steps"] == 1
        assert (await play(environment))[-1].done

    asyncio.run(run())


def test_cancelled_episode_frees_its_session(url):
    async def run():
        environment = Environment(url, max_sessions=1, timeout=10)
        episode = asyncio.create_task(play(environment, delay=0.5))
        await until(url, steps=1)
        episode.cancel()
        with pytest.raises(asyncio.CancelledError):
            await episode
        await until(url, open=0)
        assert (await play(environment))[-1].done

    asyncio.run(run())


def test_killed_server_is_a_named_stop_long_before_the_time_out():
    async def run(url):
        environment = Environment(url, max_sessions=2, timeout=600)
        async with environment.session() as between_turns:
            await between_turns.reset()
            stepping = asyncio.create_task(play(environment, delay=600))
            await until(url, steps=1)
            os.kill(read_stats(url)["pid"], signal.SIGKILL)
            for episode in (stepping, between_turns.step({"text": "go"}), play(environment)):
                with pytest.raises(EnvironmentLost, match=url):
                    await asyncio.wait_for(episode, 10)

    with serve_test_environment() as url:
        check_health(url.replace("http", "ws") + "/ws", timeout=10)
        asyncio.run(run(url))
        with pytest.raises(EnvironmentLost, match="No OpenEnv server answers"):
            check_health(url, timeout=10)


@asynccontextmanager
async def impatient_server():
    """Does what the real server does too rarely for a test: it pings every 0.4 s, and hangs up on a step."""

    async def talk(request):
        socket = web.WebSocketResponse(heartbeat=0.4)
        await socket.prepare(request)
        async for message in socket:
            if message.json()["type"] in ("step", "close"):
                break
            await socket.send_json({"type": "observation", "data": {"observation": {}, "reward": None}})
        return socket

    async def health(request):
        return web.json_response({"status": "healthy"})

    app = web.Application()
    app.add_routes([web.get("/ws", talk), web.get("/health", health)])
    async with TestServer(app, host="127.0.0.1") as server:
        yield str(server.make_url(""))


def test_pings_are_answered_while_the_model_thinks():
    async def run():
        async with impatient_server() as url, Environment(url, max_sessions=1, timeout=10).session() as session:
            await asyncio.sleep(1.2)
            return await session.reset()

    assert asyncio.run(run()) == Turn({}, 0.0, False)


def test_healthy_server_that_hangs_up_costs_one_episode():
    async def run():
        async with impatient_server() as url:
            await play(Environment(url, max_sessions=1, timeout=10))

    with pytest.raises(SessionDropped, match="closed the connection"):
        asyncio.run(run())


def test_url_without_a_scheme_is_refused():
    with pytest.raises(EnvironmentLost, match="http://host:8000"):
        Environment("127.0.0.1:8000", max_sessions=1, timeout=1)


def test_missing_extra_is_named():
    code = "import sys; sys.modules['openenv'] = None; import verl_opd.environments.sessions"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'UserError: OpenEnv environments need an extra: pip install "verl-opd[openenv]"' in result.stderr
