"""HTTP as a cluster's users need it: proxies, keys that stay secret, and replies of a limited size."""

import asyncio
import os
from collections.abc import Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import aiohttp

from verl_opd.errors import UserError

Result = TypeVar("Result")


class ReplyTooLarge(Exception):
    pass


def names_this_machine(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host.split(".")[-1] == "localhost" or (address := ip_address(host)).is_loopback or address.is_unspecified
    except ValueError:
        return False


def proxy_for(url: str) -> str | None:
    """aiohttp's own `trust_env` would also send the passwords of ~/.netrc, and take localhost to the proxy."""
    parts = urlsplit(url)
    proxy = getproxies_environment().get(parts.scheme)
    if not proxy or names_this_machine(url) or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def proxy_advice(url: str) -> str:
    """Continues the text of a failure. The proxy's address is left out, since it may hold a password."""
    parts = urlsplit(url)
    return f", through {parts.scheme}_proxy; no_proxy={parts.hostname} would go direct" if proxy_for(url) else ""


def connection_failure(error: BaseException, url: str) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return f"HTTP {error.status}{proxy_advice(url)}"
    detail = "" if isinstance(error, aiohttp.InvalidURL) else f": {error}"
    return f"the connection failed ({type(error).__name__}{detail}){proxy_advice(url)}"


def secret_in(variable: str, setting: str) -> str:
    """Messages name the `setting` and not the variable, in case the secret itself was typed there."""
    secret = os.environ.get(variable, "").strip()
    if not secret:
        raise UserError(
            f"{setting} must be the name of an environment variable, and none of that name is set here. Export it "
            "before the launch; on a Ray cluster that is already running, on each node before `ray start`."
        )
    if not (secret.isascii() and secret.isprintable()):
        raise UserError(f"The value of {setting} holds a line break or another character that HTTP cannot carry.")
    return secret


def without_secrets(text: str, header_values: Iterable[str]) -> str:
    """Some gateways quote a rejected key in their answer, with its `Bearer` or without."""
    for value in header_values:
        text = text.replace(value.split()[-1], "***")
    return text


async def read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytearray:
    too_large = ReplyTooLarge(f"a reply of more than {limit / 2**20:,.0f} MiB")
    if (response.content_length or 0) > limit:
        raise too_large
    body = bytearray()
    async for chunk in response.content.iter_any():  # a chunked or compressed reply does not say how long it is
        body += chunk
        if len(body) > limit:
            raise too_large
    return body


def run_blocking(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """On a thread of its own, in case the caller is inside an event loop."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
