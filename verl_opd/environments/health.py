"""Whether OpenEnv is installed, and whether a server of it is there."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import aiohttp

from verl_opd.errors import UserError


class EnvironmentLost(UserError):
    """The server is unreachable, gone, or unable to start an episode. The run cannot go on."""


def require_openenv() -> None:
    # Looked up and not imported: importing it loads gradio, which takes seconds.
    if find_spec("openenv") is None:
        raise UserError('OpenEnv environments need an extra: pip install "verl-opd[openenv]"')


def base_url(url: str) -> str:
    """The HTTP address of a server, also when it is given by its WebSocket address."""
    scheme, _, rest = url.partition("://")
    if scheme not in ("http", "https", "ws", "wss") or not rest:
        raise EnvironmentLost(
            f"The environment's url {url!r} is not a server's address. Write it like http://host:8000."
        )
    return f"{scheme.replace('ws', 'http')}://{rest.rstrip('/').removesuffix('/ws')}"


def check_health(url: str, timeout: float) -> None:
    """Raise EnvironmentLost unless an OpenEnv server answers at this address."""
    url = base_url(url)
    # On a thread of its own, in case the caller is inside an event loop.
    with ThreadPoolExecutor(max_workers=1) as thread:
        problem = thread.submit(asyncio.run, health_problem(url, timeout)).result()
    if problem is not None:
        raise EnvironmentLost(f"No OpenEnv server answers at {url}: {problem}. Start it, or correct the url.")


async def health_problem(url: str, timeout: float) -> str | None:
    """What is wrong with the server, or None."""
    try:
        async with aiohttp.request("GET", f"{url}/health", timeout=aiohttp.ClientTimeout(total=timeout)) as response:
            return None if response.status == 200 else f"/health gave HTTP {response.status}"
    except asyncio.TimeoutError:
        return f"/health timed out after {timeout:g} s"
    except (aiohttp.ClientError, OSError) as error:
        return f"{type(error).__name__}: {error}"
