"""Whether OpenEnv is installed, how a server of it is reached, and whether it is there."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

import aiohttp

from verl_opd.environments.failures import EnvironmentLost
from verl_opd.errors import UserError
from verl_opd.services.access import (
    connection_failure,
    proxy_advice,
    proxy_for,
    run_blocking,
    secret_in,
    without_secrets,
)

HEADERS_KEY = "openenv.headers_from_env"


def require_openenv() -> None:
    # Looked up and not imported: importing it loads gradio, which takes seconds.
    if find_spec("openenv") is None:
        raise UserError(
            'Serving an environment needs OpenEnv: pip install "openenv>=0.10,<0.11". If that conflicts with your '
            "packages, serve it from another Python environment and set openenv.url, which needs no package."
        )


@dataclass(frozen=True)
class Address:
    url: str  # the HTTP address
    header_variables: Mapping[str, str] = field(default_factory=dict)  # by header, the variable with its value

    @classmethod
    def of(cls, url: str, header_variables: Mapping[str, str] | None = None) -> "Address":
        """Also takes a server's WebSocket address."""
        scheme, _, rest = url.partition("://")
        if scheme not in ("http", "https", "ws", "wss") or not rest:
            raise EnvironmentLost(
                f"The environment's url {url!r} is not a server's address. Write it like http://host:8000."
            )
        return cls(f"{scheme.replace('ws', 'http')}://{rest.rstrip('/').removesuffix('/ws')}", header_variables or {})

    def client(self, timeout: float) -> aiohttp.ClientSession:
        limit = aiohttp.ClientTimeout(total=timeout)
        events = aiohttp.TraceConfig()  # `ws_connect` has no option against redirects
        events.on_request_redirect.append(_refuse_redirect)
        return aiohttp.ClientSession(
            headers=self.headers(), proxy=proxy_for(self.url), timeout=limit, trace_configs=[events]
        )

    def without_secrets(self, text: object) -> str:
        return without_secrets(str(text), self.headers().values())

    def headers(self) -> dict[str, str]:
        return {name: secret_in(variable, f"{HEADERS_KEY}.{name}") for name, variable in self.header_variables.items()}


async def _refuse_redirect(session: object, context: object, event: aiohttp.TraceRequestRedirectParams) -> None:
    event.response.close()
    raise aiohttp.ClientError("it redirects, which would take our headers elsewhere; give its final URL")


def check_health(address: Address, timeout: float) -> None:
    """Raise EnvironmentLost unless an OpenEnv server answers at this address."""
    if problem := run_blocking(health_problem(address, timeout)):
        raise EnvironmentLost(f"No OpenEnv server answers at {address.url}: {problem}. Start it, or correct the url.")


async def health_problem(address: Address, timeout: float) -> str | None:
    """What is wrong with the server, or None."""
    try:
        async with address.client(timeout) as http, http.get(f"{address.url}/health") as response:
            status = response.status
    except asyncio.TimeoutError:
        return f"/health timed out after {timeout:g} s"
    except (aiohttp.ClientError, OSError) as error:
        return connection_failure(error, address.url)
    hint = f" (a key goes in {HEADERS_KEY})" if status in (401, 403) else ""
    return None if status == 200 else f"/health gave HTTP {status}{hint}{proxy_advice(address.url)}"
