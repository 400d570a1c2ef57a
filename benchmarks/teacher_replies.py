"""Replies of full size in each server's format, and a server that sends them at a set pace.

python benchmarks/teacher_replies.py KIND ROUTE TOKENS_A_SECOND    # prints its URL
"""

import asyncio
import base64
import json
import socket
import sys
from typing import Any

import numpy as np
from aiohttp import web

PROMPT, RESPONSE, TOPK, VOCABULARY = 544, 19456, 64, 151936


def made_up_scores() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens [T], and ids and log-probs [T − 1, 1 + k]: of the next token, and then of the top k."""
    rng, rows = np.random.default_rng(0), PROMPT + RESPONSE - 1
    candidates = (rng.integers(VOCABULARY, size=(rows, 1)) + 2339 * rng.permutation(TOPK + 1)) % VOCABULARY
    logits = -np.sort(-4 * rng.standard_normal((rows, TOPK + 1)), axis=1)
    log_probs = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32)
    drawn = np.where(rng.random((rows, 1)) < 0.02, TOPK, rng.geometric(0.5, (rows, 1)) - 1)
    columns = np.concatenate([drawn, np.broadcast_to(np.arange(TOPK), (rows, TOPK))], axis=1)
    ids, log_probs = (np.take_along_axis(values, columns, axis=1) for values in (candidates, log_probs))
    return np.concatenate([[0], ids[:, 0]]), ids, log_probs


def _vllm_reply(route: str, ids: np.ndarray, log_probs: np.ndarray) -> dict[str, Any]:
    text, skipped = " word" if route == "completions" else None, PROMPT - 1 if route == "response_tokens" else 0
    positions: list[Any] = [None] * (1 + skipped)
    for row in zip(ids[skipped:].tolist(), log_probs[skipped:].tolist(), strict=True):
        items = enumerate(zip(*row, strict=True))
        positions.append({token: {"logprob": its, "rank": rank, "decoded_token": text} for rank, (token, its) in items})
    return {"choices": [{"prompt_logprobs": positions}]} if route == "completions" else {"prompt_logprobs": positions}


def _sglang_reply(route: str, ids: np.ndarray, log_probs: np.ndarray) -> dict[str, Any]:
    ids, log_probs = ids[PROMPT - 1 :].astype("<i4"), log_probs[PROMPT - 1 :]
    rows = [
        [[its, token, None] for token, its in zip(*row, strict=True)]
        for row in zip(ids.tolist(), log_probs.tolist(), strict=True)
    ]
    scores: dict[str, Any] = {"input_token_logprobs": [[None, 0, None], *(row[0] for row in rows)]}
    if route == "nested":
        return {"meta_info": scores | {"input_top_logprobs": [None, *(row[1:] for row in rows)]}}
    for name, values in (("idx", ids), ("val", log_probs)):
        scores[f"input_top_logprobs_{name}_flat_b64"] = base64.b64encode(values[:, 1:].tobytes()).decode()
    return {"meta_info": scores | {"input_top_logprobs_shape": [RESPONSE, TOPK], "input_top_logprobs_null_prefix": 1}}


def serve(kind: str, route: str, tokens_a_second: float) -> None:
    reply = (_vllm_reply if kind == "vllm" else _sglang_reply)(route, *made_up_scores()[1:])
    body, queue = json.dumps(reply, separators=(",", ":")).encode(), asyncio.Lock()
    del reply

    async def score(request: web.Request) -> web.Response:
        await request.read()
        async with queue:
            await asyncio.sleep((PROMPT + RESPONSE) / tokens_a_second)
        return web.Response(body=body, content_type="application/json")

    async def models(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "teacher", "owned_by": kind}]})

    async def nothing(request: web.Request) -> web.Response:
        return web.json_response({})

    app = web.Application()
    app.add_routes([web.post("/{path:.*}", score), web.get("/v1/models", models), web.get("/{path:.*}", nothing)])
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", len(body), flush=True)
    web.run_app(app, sock=listener, print=None)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], float(sys.argv[3]))
