"""A teacher server on loopback that speaks vLLM's or SGLang's protocol, and misbehaves on request."""

import base64
import io
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch

from tests.support.tiny_models import load_model
from verl_opd.services.ports import reserve_port
from verl_opd.teachers.probe import ORDINARY_IDS
from verl_opd.teachers.trials import PROBE_IDS

ScoreFn = Callable[[list[int]], np.ndarray]
Misbehave = Callable[[list[int], int], str | None]

_STATUS_FAULTS = ("307", "400", "404", "429", "503")
_FAULTS = (
    *_STATUS_FAULTS,
    "hang_up",
    "stall",
    "null",
    "empty",
    "short",
    "minus_9999",
    "uniform",
    "nan",
    "not_json",
    "huge",
)
_TOKENS_PATH = "/inference/v1/generate"
_SCORING_PATHS = {"vllm": ("/v1/completions", _TOKENS_PATH), "sglang": ("/generate",)}
_LATEST_OPTIONS = (
    "prompt_logprob_token_ids",
    "prompt_logprob_start",
    "return_flat_raw_top_logprobs",
    "return_flat_raw_top_logprobs_b64",
)


class TeacherServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, score_fn, model, kind, max_model_len, max_logprobs, misbehave, root, api_key, port) -> None:
        # Reserved, since tests stop a server and start another on its port.
        super().__init__(("127.0.0.1", port or reserve_port("127.0.0.1")), _Handler)
        self.score_fn, self.misbehave = score_fn, misbehave
        self.model, self.root, self.kind, self.api_key = model, root, kind, api_key
        self.max_model_len, self.max_logprobs = max_model_len, max_logprobs
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[list[int]] = []  # the ids of each request but the probes, failed ones too
        self.request_bytes: list[int] = []  # likewise
        self.probes = 0
        self.paths: list[str] = []  # of every request
        self.keys: set[str | None] = set()  # the Authorization headers that it has seen
        self.in_flight = self.peak_in_flight = 0
        self.attempts: Counter[tuple[int, ...]] = Counter()
        self.counting, self.scoring = threading.Lock(), threading.Lock()
        self.stopping = threading.Event()


@contextmanager
def serve_teacher(
    score_fn: ScoreFn,
    *,
    model: str,
    kind: str = "vllm",
    max_model_len: int = 4096,
    max_logprobs: int = 128,
    misbehave: Misbehave | None = None,
    root: str | None = None,
    api_key: str | None = None,
    release: str = "pinned",
    adapters: dict[str, ScoreFn] | None = None,
    sorts_keys: bool = False,
    port: int = 0,
    write: Callable[[dict], tuple[str, str]] | None = None,
) -> Iterator[TeacherServer]:
    """Serve `score_fn(ids) -> [len(ids), V]`, whose row i holds the log-probs of the token after ids[i].

    `misbehave(ids, attempt)` names a fault, or None; attempts count from 0 for each distinct ids. It also sees the
    probes, whose ids are `PROBE_IDS`. "null" and "minus_9999" strike the last token only, "uniform" and "nan"
    every token. "stall" never answers, and "huge" announces a gigabyte.

    `write(request)` gives the text and the finish_reason of a completion.

    `release` is "pinned" (vLLM 0.24, SGLang 0.5.12), "latest" (vLLM 0.35 with --enable-scale-out, SGLang 1.0.1), or
    "locked" (vLLM 0.35 without that flag).
    """
    server = TeacherServer(score_fn, model, kind, max_model_len, max_logprobs, misbehave, root or model, api_key, port)
    server.release, server.adapters, server.sorts_keys, server.write = release, adapters or {}, sorts_keys, write
    thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.stopping.set()
        server.shutdown()
        server.server_close()
        thread.join()


class _Handler(BaseHTTPRequestHandler):
    server: TeacherServer

    def log_message(self, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        server = self.server
        if not self._admit():
            return
        if self.path == "/v1/models":
            root = server.root if server.kind == "vllm" else server.model
            card = {"id": server.model, "root": root, "owned_by": server.kind, "max_model_len": server.max_model_len}
            adapters = [{"id": name, "root": f"/adapters/{name}", "parent": server.model} for name in server.adapters]
            self._answer(200, {"object": "list", "data": [card, *adapters]})
        elif server.kind == "sglang" and self.path == (
            "/model_info" if server.release == "latest" else "/get_model_info"
        ):
            self._answer(200, {"model_path": server.root, "is_generation": True})
        else:
            self._refuse(404, "Not Found")

    def do_POST(self) -> None:
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._admit():
            return
        is_writing = self.path == "/v1/completions" and "stop_token_ids" in request
        if not is_writing and self.path not in _SCORING_PATHS[server.kind]:
            return self._refuse(404, "Not Found")
        if self.path == _TOKENS_PATH:
            if server.release == "locked":
                return self._refuse(403, "Forbidden")
            request |= request["sampling_params"] | {"prompt": request["token_ids"]}
        if server.release != "latest":
            request = {name: value for name, value in request.items() if name not in _LATEST_OPTIONS}
        ids = request["prompt" if "prompt" in request else "input_ids"]
        is_probe = ids in (PROBE_IDS, ORDINARY_IDS)
        with server.counting:
            server.probes += is_probe
            server.requests += [] if is_probe else [ids]
            server.request_bytes += [] if is_probe else [int(self.headers["Content-Length"])]
            attempt = server.attempts[tuple(ids)]
            server.attempts[tuple(ids)] += 1
            server.in_flight += not is_probe
            server.peak_in_flight = max(server.peak_in_flight, server.in_flight)
        try:
            fault = server.misbehave(ids, attempt) if server.misbehave else None
            assert fault is None or fault in _FAULTS, fault
            answer = self._score(request, ids, fault)
        finally:
            # Before answering, or the client's next request could be counted together with this one.
            with server.counting:
                server.in_flight -= not is_probe
        if answer is not None:
            self._answer(*answer)

    def _score(self, request: dict, ids: list[int], fault: str | None) -> tuple[int, Any] | None:
        server = self.server
        if fault in _STATUS_FAULTS:
            return _error(int(fault), f"told to answer {fault}")
        if fault == "stall":
            server.stopping.wait()
        if fault in ("stall", "hang_up"):
            return None
        if fault == "not_json":
            return 200, b"<html>"
        if fault == "huge":
            return 200, b"{", 2**30
        if "stop_token_ids" in request:
            text, reason = server.write(request)
            return 200, {"choices": _damaged([{"index": 0, "text": text, "finish_reason": reason}], fault)}
        if server.score_fn is None:
            return _error(400, "This server only writes.")
        if len(ids) >= server.max_model_len:
            return _error(400, f"This model's maximum context length is {server.max_model_len} tokens.")
        if server.kind == "vllm":
            if request["model"] not in (server.model, *server.adapters):
                return _error(404, f"The model `{request['model']}` does not exist.")
            if request["max_tokens"] < 1:
                return _error(400, "max_tokens must be at least 1")
            chosen = request.get("prompt_logprob_token_ids")
            if (len(chosen[0]) if chosen else request["prompt_logprobs"] or 0) > server.max_logprobs:
                return _error(400, f"Requested prompt logprobs greater than max allowed: {server.max_logprobs}")

        score_fn = server.adapters.get(request.get("model", request.get("lora_path")), server.score_fn)
        with server.scoring:
            log_probs = np.array(score_fn(ids), dtype=np.float32)[:-1]  # row i scores ids[i + 1]
        if fault == "uniform":
            log_probs[:] = -np.log(log_probs.shape[1])
        elif fault == "nan":
            log_probs[:] = np.nan
        elif fault == "minus_9999":
            log_probs[-1, ids[-1]] = -np.inf
        reply = _vllm_reply if server.kind == "vllm" else _sglang_reply
        return 200, reply(request, ids, log_probs, fault)

    def _admit(self) -> bool:
        self.server.paths.append(self.path)
        self.path = urlsplit(self.path).path  # it is also the proxy for any host
        offered = self.headers.get("Authorization")
        self.server.keys.add(offered)
        if self.server.api_key is None or offered == f"Bearer {self.server.api_key}":
            return True
        self._refuse(401, f"Incorrect key: {offered}")
        return False

    def _refuse(self, status: int, message: str) -> None:
        self._answer(*_error(status, message))

    def _answer(self, status: int, body: Any, length: int | None = None) -> None:
        encoded = body if isinstance(body, bytes) else json.dumps(body, sort_keys=self.server.sorts_keys).encode()
        with suppress(ConnectionError):  # the client may have given up
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(length or len(encoded)))
            if status == 307:
                self.send_header("Location", f"{self.server.url}/moved")
            self.end_headers()
            self.wfile.write(encoded)


def _error(status: int, message: str) -> tuple[int, dict]:
    return status, {"error": {"message": message, "code": status}}


def _likeliest(row: np.ndarray, count: int) -> list[int]:
    return np.argsort(-row, kind="stable")[:count].tolist()


def _damaged(entries: list, fault: str | None) -> list:
    return {"null": [*entries[:-1], None], "empty": [], "short": entries[:-1]}.get(fault, entries)


def _vllm_reply(request: dict, ids: list[int], log_probs: np.ndarray, fault: str | None) -> dict:
    if chosen := request.get("prompt_logprob_token_ids"):
        values = np.take_along_axis(log_probs[request["prompt_logprob_start"] :], np.array(chosen), axis=1)
        np.save(file := io.BytesIO(), np.where(np.array(chosen) < 0, -np.inf, values)[fault == "short" :])
        return {"prompt_token_id_logprobs": base64.b64encode(file.getvalue()).decode()}
    if request["prompt_logprobs"] is None:
        return {"prompt_logprobs": None}
    entries: list[Any] = [None]
    for token, row in zip(ids[1:], np.maximum(log_probs, -9999.0), strict=True):
        ranks = {token: int((row >= row[token]).sum())}
        ranks.update({top: rank for rank, top in enumerate(_likeliest(row, request["prompt_logprobs"]), start=1)})
        entries.append({str(id_): {"logprob": float(row[id_]), "rank": rank} for id_, rank in ranks.items()})
    skipped = request.get("prompt_logprob_start", 0)
    entries[1 : 1 + skipped] = [None] * skipped
    scores = {"prompt_logprobs": _damaged(entries, fault)}
    return {"choices": [{"index": 0}], **scores} if "token_ids" in request else {"choices": [{"index": 0, **scores}]}


def _sglang_reply(request: dict, ids: list[int], log_probs: np.ndarray, fault: str | None) -> dict:
    def value(row: np.ndarray, token: int) -> float | None:
        return float(row[token]) if np.isfinite(row[token]) else None

    start = request["logprob_start_len"]
    actuals: list[Any] = [[None, ids[start], None]]
    tops: list[Any] = [None]
    for token, row in zip(ids[start + 1 :], log_probs[start:], strict=True):
        actuals.append([value(row, token), token if token < len(row) - 1 else 0, None])
        tops.append([[value(row, top), top, None] for top in _likeliest(row, request["top_logprobs_num"])])
    scores = {"input_token_logprobs": _damaged(actuals, fault), "input_top_logprobs": _damaged(tops, fault)}
    if request.get("return_flat_raw_top_logprobs_b64"):
        rows = log_probs[start:]
        top_ids = np.array([_likeliest(row, request["top_logprobs_num"]) for row in rows], "<i4")
        del scores["input_top_logprobs"]
        for name, array in (("idx", top_ids), ("val", np.take_along_axis(rows, top_ids, axis=1))):
            scores[f"input_top_logprobs_{name}_flat_b64"] = base64.b64encode(array.tobytes()).decode()
            scores[f"input_top_logprobs_{name}_flat_b64_dtype"] = str(array.dtype)
        scores |= {"input_top_logprobs_shape": top_ids.shape, "input_top_logprobs_null_prefix": 1}
    return {"text": "", "meta_info": scores}


def serve_model(folder, **options):
    model = load_model(folder)

    @torch.no_grad()
    def score(ids):
        return model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()

    return serve_teacher(score, model=folder, **options)
