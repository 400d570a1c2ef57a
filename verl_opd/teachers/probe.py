"""The launch's look at a teacher's server: what it serves, what it can score, and the cheapest way to ask."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from verl_opd.services.access import run_blocking
from verl_opd.services.service import GaveUp, Service, Transient
from verl_opd.teachers.connection import ApiKey, RequestRefused, TeacherConnection
from verl_opd.teachers.identity import Identity
from verl_opd.teachers.reply import TeacherError, TeacherReply
from verl_opd.teachers.routes import ROUTES, Question, Route
from verl_opd.teachers.served_models import ServedModel, find_model, list_models

# What a probe has scored, as a prompt of two tokens and its response: ids that every vocabulary has.
PROBE_IDS = [1, 2, 3, 7, 4, 9, 5, 8, 6, 3, 9, 2, 5, 7, 1, 4]
# In a real vocabulary those may be special or untrained, and bf16 then moves their scores by whole nats. These are not.
ORDINARY_IDS = [1300 + 271 * place % 700 for place in range(32)]
_CANDIDATES = 8

_CONTEXT_FLAG = {"vllm": "--max-model-len", "sglang": "--context-length"}
# The part of its context that a server keeps from the input. vLLM insists on generating one token.
RESERVED_TOKENS = {"vllm": 1, "sglang": 7}


@dataclass(frozen=True)
class ServerInfo:
    kind: str  # a key of ROUTES
    route: str
    model: str  # the name under which the server knows the teacher
    weights: str | None = None  # where they are, on the server's machine
    is_adapter: bool = False
    most_tokens: int | None = None  # of prompt and response together
    probe_ids: list[int] | None = None  # these two are the `Identity`'s
    probe_scores: list[float] | None = None


def probe(
    url: str,
    key: ApiKey,
    *,
    model_path: str,
    served_model_name: str | None = None,
    context_length: int,
    topk: int,
    timeout: float,
) -> ServerInfo:
    """Check that the server has this model and can score `context_length` tokens with the top `topk` at each."""
    connection, service = TeacherConnection(url, key), Service(url, retries=2, timeout=timeout, check=None)

    async def look() -> ServerInfo:
        try:
            kind, models = await service.call(lambda: list_models(connection))
            model = choose_model(models, model_path, served_model_name, connection.url)
            most_tokens = _check_context(kind, model, context_length, connection.url)
            question = small_question(model.id, model.parent is not None, topk)
            route = await _cheapest_route(connection, service, kind, question, timeout)
            identity = await identify(connection, service, ROUTES[kind][route], model)
            scored = identity.probe_ids, identity.probe_scores
            return ServerInfo(kind, route, model.id, model.root, question.is_adapter, most_tokens, *scored)
        except GaveUp as failure:
            raise TeacherError(f"The teacher at {connection.url} {failure}") from None
        finally:
            await connection.close()

    return run_blocking(look())


def small_question(model: str, is_adapter: bool, topk: int, ids: list[int] | None = None) -> Question:
    ids = list(ids or PROBE_IDS)
    return Question(model, is_adapter, ids[:2], ids[2:], topk, vocab_size=max(ids) + 2)


async def identify(connection: TeacherConnection, service: Service, route: Route, model: ServedModel) -> Identity:
    async def score(ids: list[int], topk: int) -> TeacherReply:
        question = small_question(model.id, model.parent is not None, topk, ids)
        return route.read(question, await route.fetch(connection, question))

    try:
        # An id beyond its vocabulary can kill a server, so its own candidates must first show that there are more.
        largest = (await service.call(lambda: score(PROBE_IDS, _CANDIDATES))).top_ids.max()
        ids = ORDINARY_IDS if largest > max(ORDINARY_IDS) else PROBE_IDS
        scores = (await service.call(lambda: score(ids, 0))).token_log_probs
    except RequestRefused:  # it may allow fewer candidates
        return Identity(model.id, model.root)
    return Identity(model.id, model.root, ids, scores.tolist())


def choose_model(models: list[ServedModel], model_path: str, name: str | None, url: str) -> ServedModel:
    found = next((model for model in models if model.id == name), None) if name else find_model(models, model_path)
    if found:
        return found
    served = f"the server at {url} serves {', '.join(model.id for model in models)}"
    if name:
        raise TeacherError(f"The teacher's served_model_name is {name}, but {served}. Set it to one of those.")
    raise TeacherError(
        f"The teacher's model_path is {model_path}, but {served}. Correct model_path or url; or, if these are the "
        f"weights that you mean, set the teacher's served_model_name={models[0].id}."
    )


def _check_context(kind: str, model: ServedModel, context_length: int, url: str) -> int | None:
    if model.max_model_len is None:
        return None
    most_tokens = model.max_model_len - RESERVED_TOKENS[kind]
    if most_tokens < context_length:
        raise TeacherError(
            f"Prompt and response may be {context_length} tokens together, but the teacher at {url} can score only "
            f"{most_tokens}. Start it with {_CONTEXT_FLAG[kind]} {context_length + RESERVED_TOKENS[kind]}, "
            "or lower data.max_prompt_length or data.max_response_length."
        )
    return most_tokens


async def _cheapest_route(
    connection: TeacherConnection, service: Service, kind: str, question: Question, timeout: float
) -> str:
    *cheaper, (name, fallback) = ROUTES[kind].items()
    for cheaper_name, route in cheaper:
        with suppress(Transient, RequestRefused, asyncio.TimeoutError):
            if await asyncio.wait_for(_is_offered(connection, route, question), timeout):
                return cheaper_name
    try:
        await service.call(lambda: _is_offered(connection, fallback, question))
    except RequestRefused as refusal:
        if "logprobs" not in str(refusal):
            raise
        flag = f"start the server with --max-logprobs {question.topk}, or " if kind == "vllm" else ""
        raise TeacherError(
            f"{refusal}. To go on, {flag}lower distillation.distillation_loss.topk, which is {question.topk}."
        ) from None
    return name


async def _is_offered(connection: TeacherConnection, route: Route, question: Question) -> bool:
    body = await connection.send(route.path, route.payload(question), question.most_bytes)
    route.read(question, body)
    return route.was_taken(body)
