import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

pytest.importorskip("openenv")

from tests.support.clocks import skippable_clock
from tests.support.environments import read_stats, reward_for, serve_test_environment
from verl_opd.environments.environment import Environment
from verl_opd.environments.failures import ActionRejected, EnvironmentLost, EpisodeFailed, EpisodeTimeout
from verl_opd.environments.health import Address, check_health, health_problem
from verl_opd.environments.session import Turn
from verl_opd.environments.text import observation_to_text
from verl_opd.errors import UserError
from verl_opd.services import service
from verl_opd.services.outages import OutageWatch

KEY = "made-up-for-this-test"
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


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(service, "FIRST_PAUSE_SECONDS", 0.001)


def at(url, max_sessions=1, timeout=10, headers=None, **options):
    return Environment(Address.of(url, headers), max_sessions=max_sessions, timeout=timeout, **options)


async def play(environment, ready=None, **reset):
    async def episode(session, first):
        if ready:
            await ready
        turns = [first]
        while not turns[-1].done:
            turns.append(await session.step(environment.text_to_action("go")))
        return turns

    return await environment.play(reset, episode)


async def watched(environment, work, cause):
    """As the trainer watches it, from when the client has met `cause`."""
    task, watch = asyncio.ensure_future(work), OutageWatch(0.5, say=print)
    give_up = time.monotonic() + 30
    try:
        while not (await asyncio.wait([task], timeout=0.02))[0]:
            if cause in ((status := environment.service.status()).cause or "") or time.monotonic() > give_up:
                watch.look([status])
        return task.result()
    finally:
        task.cancel()
        await asyncio.wait([task])


def play_together(environments, **reset):
    async def run():
        return await asyncio.gather(*(play(environment, **reset) for environment in environments))

    return asyncio.run(run())


def play_once_all_are_open(url, sessions, environments, **reset):
    """No episode takes a step until that many sessions are open at once."""

    async def run():
        ready = asyncio.create_task(until(url, peak=sessions))
        return await asyncio.gather(*(play(environment, ready, **reset) for environment in environments))

    return asyncio.run(run())


def test_episode_gives_observations_rewards_and_an_end(url):
    [turns] = play_together([at(url)], turns=np.int64(3), start="hello")

    assert [observation_to_text(turn.observation) for turn in turns] == ["hello", "turn 1", "turn 2", "turn 3"]
    assert [turn.reward for turn in turns] == [None] + [reward_for("go") / 3] * 3
    assert [turn.done for turn in turns] == [False, False, False, True]
    assert read_stats(url)["open"] == 0


def test_sixteen_slow_episodes_overlap(url):
    play_once_all_are_open(url, 16, [at(url, 16)] * 16, delay=0.1)
    assert read_stats(url)["peak"] == 16


def test_max_sessions_bounds_the_open_sessions(url):
    play_once_all_are_open(url, 3, [at(url, 3)] * 9, delay=0.1)
    assert (read_stats(url)["peak"], read_stats(url)["resets"]) == (3, 9)


def test_workers_that_together_exceed_the_capacity_wait_their_turn(url):
    workers = [at(url, 16) for _ in range(3)]
    episodes = play_once_all_are_open(url, CAPACITY, workers * 16, delay=0.2)

    assert [len(turns) for turns in episodes] == [3] * 48
    assert (read_stats(url)["peak"], read_stats(url)["steps"]) == (CAPACITY, 96)


def test_server_that_stays_full_is_a_named_stop(url):
    async def run():
        other_job, ours, release = at(url, CAPACITY), at(url), asyncio.Event()
        holders = asyncio.gather(*(other_job.play({}, lambda *_: release.wait()) for _ in range(CAPACITY)))
        await until(url, resets=CAPACITY)
        with pytest.raises(UserError, match=r"no usable reply from the environment .* max_concurrent_envs"):
            await watched(ours, play(ours), "max_concurrent_envs")
        release.set()
        await holders

    asyncio.run(run())


def test_session_survives_a_malformed_action(url):
    async def episode(session, first):
        with pytest.raises(ActionRejected, match="text: Field required"):
            await session.step({"wrong": 1})
        return await session.step({"text": "go"})

    assert asyncio.run(at(url).play({"turns": 1}, episode)).done


@pytest.mark.parametrize(("shows_errors", "outcome"), [(False, EpisodeFailed), (True, ActionRejected)])
def test_an_error_of_the_environment_fails_the_episode_unless_it_is_to_be_shown(url, shows_errors, outcome):
    with pytest.raises(outcome, match="database is down"):
        play_together([at(url, shows_errors=shows_errors)], fault="step")


def test_a_reset_that_fails_once_is_tried_again(url):
    environment = at(url)
    assert play_together([environment], fault="reset")[0][-1].done and environment.service.retried == 1


def test_failed_reset_names_its_arguments(url):
    with pytest.raises(EpisodeFailed, match=r"3 times in a row: .*'turns': 0}: turns must be positive"):
        play_together([at(url)], turns=0)


def test_time_out_ends_the_episode_and_the_step_is_not_repeated(url, monkeypatch):
    skip = skippable_clock(monkeypatch)

    async def episode(session, first):
        step = asyncio.create_task(session.step({"text": "go"}))
        await until(url, steps=1)
        skip(11)
        with pytest.raises(EpisodeTimeout, match="over 10 s for a step"):
            await step
        with pytest.raises(EpisodeFailed, match="has ended"):
            await session.step({"text": "go"})

    async def run():
        environment = at(url)
        await environment.play({"delay": 3}, episode)
        assert read_stats(url)["steps"] == 1
        assert (await play(environment))[-1].done

    asyncio.run(run())


def test_cancelled_episode_frees_its_session(url):
    async def run():
        environment = at(url)
        episode = asyncio.create_task(play(environment, delay=2))
        await until(url, steps=1)
        episode.cancel()
        with pytest.raises(asyncio.CancelledError):
            await episode
        await until(url, open=0)
        assert (await play(environment))[-1].done

    asyncio.run(run())


def test_killed_server_is_a_named_stop_long_before_the_time_out():
    async def run(url):
        environment = at(url, timeout=600)
        stepping = asyncio.create_task(play(environment, delay=600))
        await until(url, steps=1)
        os.kill(read_stats(url)["pid"], signal.SIGKILL)
        with pytest.raises(UserError, match=f"no usable reply from the environment at {url} .* connection failed"):
            await watched(environment, stepping, "connection failed")

    with serve_test_environment() as url:
        check_health(Address.of(url.replace("http", "ws") + "/ws"), timeout=10)
        asyncio.run(run(url))
        with pytest.raises(EnvironmentLost, match="No OpenEnv server answers"):
            check_health(Address(url), timeout=10)


@asynccontextmanager
async def odd_server(fault=None, key=None, skip=None):
    """Does what the real server does too rarely for a test. It is the proxy for any host."""
    state = SimpleNamespace(away_for=0, resets=0, socket=None, has_pong=asyncio.Event())

    @web.middleware
    async def gateway(request, handler):
        if state.away_for:
            state.away_for -= 1
            raise web.HTTPBadGateway
        if key and request.headers.get("X-Api-Key") != key:
            raise web.HTTPUnauthorized
        if fault == "redirects" and not request.query:
            raise web.HTTPTemporaryRedirect(f"{request.path}?moved")
        return await handler(request)

    async def talk(request):
        socket = state.socket = web.WebSocketResponse(autoping=False)
        await socket.prepare(request)
        async for message in socket:
            if message.type is aiohttp.WSMsgType.PONG:
                state.has_pong.set()
                continue
            kind = message.json()["type"]
            state.resets += kind == "reset"
            if kind == "step" and fault == "restarts" and state.resets == 1:
                state.away_for = 8
            if kind == "close" or state.away_for or (kind, fault) == ("step", "hangs up"):
                break
            if (kind, fault) == ("step", "quotes the key"):
                await socket.send_json({"type": "error", "data": {"code": "EXECUTION_ERROR", "message": f"Bad {key}"}})
            elif (kind, fault) == ("reset", "never resets"):
                skip(11)
            else:
                seen = {"text": "a" * 2**21} if (kind, fault) == ("step", "says too much") else {}
                await socket.send_json({"type": "observation", "data": {"observation": seen, "done": kind == "step"}})
        return socket

    async def health(request):
        return web.json_response({"status": "healthy"})

    app = web.Application(middlewares=[gateway])
    app.add_routes([web.get("/ws", talk), web.get("/health", health)])
    async with TestServer(app, host="127.0.0.1") as server:
        yield str(server.make_url("")), state


def play_on_odd_server(fault=None, key=None, skip=None, **options):
    async def run():
        async with odd_server(fault, key, skip) as (url, state):
            return await play(at(url, **options)), state

    return asyncio.run(run())


def test_pings_are_answered_while_the_model_thinks():
    async def run():
        async def episode(session, first):
            await state.socket.ping()
            await asyncio.wait_for(state.has_pong.wait(), 30)
            return await session.step({})

        async with odd_server() as (url, state):
            return await at(url).play({}, episode)

    assert asyncio.run(run()) == Turn({}, None, True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("hangs up", "closed the connection"),
        ("says too much", "sent a reply of more than"),
        ("never resets", "3 times in a row: .* took over 10 s for a reset"),
    ],
)
def test_a_healthy_server_that_fails_costs_one_episode(monkeypatch, fault, cause):
    monkeypatch.setattr("verl_opd.environments.environment.MOST_REPLY_BYTES", 2**20)
    with pytest.raises(EpisodeFailed, match=cause):
        play_on_odd_server(fault, skip=skippable_clock(monkeypatch))


def test_an_episode_starts_again_once_its_server_is_back():
    turns, state = play_on_odd_server("restarts")
    assert [turn.done for turn in turns] == [False, True] and state.resets == 2


def test_headers_reach_the_server_and_no_message(monkeypatch):
    monkeypatch.setenv("GAME_KEY", KEY)
    assert play_on_odd_server(key=KEY, headers={"X-Api-Key": "GAME_KEY"})[0][-1].done
    with pytest.raises(EpisodeFailed, match=r"Bad \*\*\*"):
        play_on_odd_server("quotes the key", KEY, headers={"X-Api-Key": "GAME_KEY"})


def test_a_redirect_is_not_followed():
    async def run():
        async with odd_server("redirects") as (url, _), Address.of(url).client(5) as http:
            with pytest.raises(aiohttp.ClientError, match="final URL"):
                await http.ws_connect(f"{url}/ws")
            return await health_problem(Address.of(url), 5)

    assert "final URL" in asyncio.run(run())


def test_a_proxy_is_used(monkeypatch):
    async def run():
        async with odd_server() as (proxy, _):
            monkeypatch.setenv("http_proxy", proxy)
            monkeypatch.setenv("no_proxy", "")
            return await play(at("http://game.invalid"))

    assert asyncio.run(run())[-1].done


def test_url_without_a_scheme_is_refused():
    with pytest.raises(EnvironmentLost, match="http://host:8000"):
        at("127.0.0.1:8000")


def test_only_serving_an_environment_needs_the_package():
    code = "import sys; sys.modules['openenv'] = None; import verl_opd.environments.environment; print('imported'); "
    code += "from verl_opd.environments.server import serve; serve('verl_opd.demo.game:app').__enter__()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "imported\n" and 'needs OpenEnv: pip install "openenv>=0.10,<0.11"' in result.stderr
