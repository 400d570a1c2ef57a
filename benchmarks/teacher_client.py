"""What a teacher's replies cost the run: CPU time on each route, and time-outs and memory in a step of full size.

    scripts/isolated python benchmarks/teacher_client.py routes [--rounds N]
    scripts/isolated python benchmarks/teacher_client.py step [--workers N] [--speed-up N] [--samples N] [--instant]

`routes` compares with the first release, which it takes from git. Its rows for the pool need vLLM.

The time is the client's alone, over loopback; the pool's also covers vLLM's building of its lists, and pickling. Each
figure is the median over fresh processes of the fastest of four replies.
"""

import argparse
import asyncio
import importlib.util
import json
import math
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from peak_memory import peak_mib, resident_bytes
from teacher_replies import PROMPT, RESPONSE, TOPK, VOCABULARY, made_up_scores

_FIRST_RELEASE = "e4169bf"
_SLOWEST_SERVER = 1580  # tokens a second, of vLLM's /v1/completions at k=64
_REPLIES = 4  # the fastest counts, as the one that other work disturbed least
# By kind, the first release's route and then the others.
_ROUTES = {"vllm": ("completions", "tokens", "response_tokens"), "sglang": ("nested", "flat"), "pool": ("vllm",)}


@contextmanager
def _server(kind: str, route: str, tokens_a_second: float) -> Iterator[tuple[str, int]]:
    """Its URL, and the bytes of its reply."""
    script = str(Path(__file__).with_name("teacher_replies.py"))
    with subprocess.Popen([sys.executable, script, kind, route, str(tokens_a_second)], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout
            url, size = child.stdout.readline().decode().split()
            yield url, int(size)
        finally:
            child.kill()


class _PoolServer:
    """All that follows the engine's tensors: vLLM's own lists, the plugin's hook, and the pickling that Ray does."""

    def __init__(self, replies: Any) -> None:
        import torch

        _, ids, log_probs = made_up_scores()
        self._tensors = torch.from_numpy(ids), torch.from_numpy(log_probs), torch.ones(len(ids), dtype=torch.long), None
        self._utils = SimpleNamespace(extract_prompt_logprobs=lambda *_: None)
        replies.keep_sampled_tokens_vllm(self._utils)
        self.size = 0

    async def generate(self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any]) -> Any:
        from vllm import SamplingParams
        from vllm.v1.engine.logprobs import LogprobsProcessor

        request = SimpleNamespace(sampling_params=SamplingParams(**sampling_params))
        processor, fields = LogprobsProcessor.from_new_request(None, request), {}
        processor._update_prompt_logprobs(self._tensors)
        self._utils.extract_prompt_logprobs(processor, TOPK, fields)
        sent = pickle.dumps(fields, protocol=5)
        self.size = len(sent)
        return SimpleNamespace(extra_fields=pickle.loads(sent))


def _first_releases_client(kind: str, url: str) -> Any:
    if kind == "pool":
        from verl_opd.integration import pool_replies, server_teachers

        return server_teachers.PoolClient(_PoolServer(pool_replies), "vllm", TOPK, retries=0)
    from verl_opd.clients.teacher_server import ServerInfo, TeacherClient

    limits = {"max_concurrency": 1, "timeout": 300, "retries": 0}
    return TeacherClient(url, ServerInfo(kind, "teacher"), vocab_size=VOCABULARY, topk=TOPK, **limits)


def _client(kind: str, route: str, url: str, limits: Any = None) -> Any:
    from verl_opd.teachers.client import Limits, UrlClient
    from verl_opd.teachers.connection import ApiKey
    from verl_opd.teachers.probe import ServerInfo

    limits = limits or Limits(requests=1, tokens=PROMPT + RESPONSE, timeout=300, retries=0)
    if kind == "pool":
        from verl_opd.integration.rollout import pool_client, pool_replies

        return pool_client.PoolClient("teacher", _PoolServer(pool_replies), "vllm", VOCABULARY, TOPK, limits)
    return UrlClient("teacher", url, ApiKey(None), ServerInfo(kind, route, "teacher"), VOCABULARY, TOPK, limits)


async def _measure(kind: str, route: str, url: str, is_first_release: bool) -> dict[str, float]:
    """CPU seconds for one reply: of the client, and of the regrouping into symbols that follows it."""
    import torch

    from verl_opd.core import symbols

    client = _first_releases_client(kind, url) if is_first_release else _client(kind, route, url)
    vocabulary = (symbols.Alphabet if is_first_release else symbols.SharedVocabulary)(VOCABULARY, (1, 2), True)
    tokens, ids, log_probs = made_up_scores()
    seconds = []
    for _ in range(_REPLIES):
        start = time.process_time()
        reply = await client.score(tokens[:PROMPT].tolist(), tokens[PROMPT:].tolist())
        scored = time.process_time()
        arrays = reply.top_ids.astype(np.int64), reply.top_log_probs, tokens[PROMPT:], reply.token_log_probs
        symbols.from_server(*map(torch.from_numpy, arrays), vocabulary)
        seconds.append((scored - start, time.process_time() - start))
    assert np.array_equal(reply.top_ids, ids[PROMPT - 1 :, 1:])
    assert np.array_equal(reply.token_log_probs, log_probs[PROMPT - 1 :, 0])
    measured = dict(zip(("client", "both"), np.min(seconds, axis=0), strict=True))
    if kind == "pool":
        return measured | {"size": client._server.size}
    await client.close()
    return measured


def compare_routes(rounds: int) -> None:
    print("| route | release | MB a reply | tokens a CPU second | speed-up (range) | with the regrouping |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as first_release:
        archive = subprocess.check_output(["git", "archive", _FIRST_RELEASE], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", first_release], input=archive, check=True)
        for kind in _ROUTES:
            if kind == "pool" and not importlib.util.find_spec("vllm"):
                print("The pool is skipped: vLLM is not installed.")
            else:
                _compare_routes_of(kind, first_release, rounds)


def _compare_routes_of(kind: str, first_release: str, rounds: int) -> None:
    """The cases take turns, since a shared core's speed drifts."""
    routes = _ROUTES[kind]
    cases = [(routes[0], first_release), *((route, "") for route in routes)]
    with ExitStack() as stack:
        servers = {route: stack.enter_context(_server(kind, route, math.inf)) for route in routes if kind != "pool"}
        turns = [
            [_in_a_new_process(kind, route, folder, *servers.get(route, ("", 0))) for route, folder in cases]
            for _ in range(rounds)
        ]
    for place, (route, folder) in enumerate(cases):
        rate = (PROMPT + RESPONSE) / statistics.median(turn[place]["client"] for turn in turns)
        client, both = ([turn[0][part] / turn[place][part] for turn in turns] for part in ("client", "both"))
        print(
            f"| {kind} {route} | {'first' if folder else 'this'} | {turns[0][place]['size'] / 1e6:.1f} | {rate:,.0f} | "
            f"{statistics.median(client):.1f}× ({min(client):.1f} to {max(client):.1f}) | "
            f"{statistics.median(both):.1f}× |",
            flush=True,
        )


def _in_a_new_process(kind: str, route: str, first_release: str, url: str, size: int) -> dict[str, float]:
    command = [sys.executable, __file__, "measure", json.dumps([kind, route, url, bool(first_release)])]
    variables = os.environ | {"OMP_NUM_THREADS": "1"} | ({"PYTHONPATH": first_release} if first_release else {})
    return {"size": size} | json.loads(subprocess.check_output(command, env=variables).splitlines()[-1])


async def take_step(workers: int, speed_up: float, samples: int, is_instant: bool) -> None:
    """The server runs `speed_up` times as fast as vLLM's slowest route, and every time limit is as much shorter."""
    from verl_opd.config.spec import teacher_limits_of
    from verl_opd.integration.launch.composing import compose
    from verl_opd.services.outages import OutageWatch

    config = compose(["algorithm=opd", f"actor_rollout_ref.rollout.agent.num_workers={workers}"])
    limits = teacher_limits_of(config)
    limits = replace(limits, timeout=limits.timeout / speed_up)
    watch, tokens = OutageWatch(config.trainer.max_outage_seconds / speed_up, print), made_up_scores()[0]

    async def score(client: Any) -> None:
        await client.score(tokens[:PROMPT], tokens[PROMPT:])  # the scores are dropped, so they count for nothing

    with _server("vllm", "completions", math.inf if is_instant else _SLOWEST_SERVER * speed_up) as (url, _):
        clients = [_client("vllm", "completions", url, limits) for _ in range(workers)]
        before, start = resident_bytes("VmRSS") / 2**20, time.monotonic()
        scoring = asyncio.gather(*(score(clients[number % workers]) for number in range(samples)))
        while not (await asyncio.wait([scoring], timeout=0.1))[0]:
            watch.look(client.service.status() for client in clients)
        scoring.result()
        await asyncio.gather(*(client.close() for client in clients))
    print(
        f"{samples} samples in {time.monotonic() - start:.0f} s, with {sum(each.service.retried for each in clients)} "
        f"retries and a peak of {peak_mib() - before:,.0f} MiB over all {workers} client(s)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("routes").add_argument("--rounds", type=int, default=5)
    commands.add_parser("measure").add_argument("case", type=json.loads)
    step = commands.add_parser("step")
    step.add_argument("--workers", type=int, default=8)
    step.add_argument("--speed-up", type=float, default=15)
    step.add_argument("--samples", type=int, default=512)
    step.add_argument("--instant", action="store_true", help="the server answers at once: the worst case for memory")
    arguments = parser.parse_args()
    if arguments.command == "routes":
        compare_routes(arguments.rounds)
    elif arguments.command == "step":
        asyncio.run(take_step(arguments.workers, arguments.speed_up, arguments.samples, arguments.instant))
    else:
        print(json.dumps(asyncio.run(_measure(*arguments.case))))


if __name__ == "__main__":
    main()
