"""The launch's look at a teacher's server: what it serves, what it can score, and the cheapest way to ask."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from verl_opd.services.access import run_blocking
from verl_opd.services.service import GaveUp, Service, Transient
from verl_opd.teachers.connection import ApiKey, RequestRefused, TeacherConnection
from verl_opd.teachers.identity import Identity
from verl_opd.teachers.image_routes import IMAGE_ROUTES, Pictures
from verl_opd.teachers.reply import TeacherError, TeacherReply
from verl_opd.teachers.routes import CHOSEN_IDS, ROUTES, Question, Route
from verl_opd.teachers.served_models import ServedModel, find_model, list_models
from verl_opd.teachers.trials import CHOSEN_IDS_SINCE, PROBE_IDS, ImageTrial, chosen_ids_for_trial, require_sight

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
    image_route: str | None = None  # a key of its IMAGE_ROUTES, if it is sent images


def probe(
    url: str,
    key: ApiKey,
    *,
    model_path: str,
    served_model_name: str | None = None,
    context_length: int,
    topk: int,
    timeout: float,
    chosen_ids: int = 0,
    images: ImageTrial | None = None,
) -> ServerInfo:
    """Check that the server has this model and can score `context_length` tokens with the top `topk` at each.

    It may also have to score that many `chosen_ids` at each, and to see images.
    """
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
            if chosen_ids:
                await _require_chosen_ids(connection, service, kind, question, chosen_ids)
            by = await _image_route(connection, service, kind, route, question, images) if images else None
            return ServerInfo(kind, route, model.id, model.root, question.is_adapter, most_tokens, *scored, by)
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


async def _require_chosen_ids(
    connection: TeacherConnection, service: Service, kind: str, question: Question, width: int
) -> None:
    cause, question = (
        "SGLang takes only one list for all positions",
        replace(question, chosen=chosen_ids_for_trial(width)),
    )
    if kind == "vllm":
        try:
            await service.call(partial(_is_offered, connection, CHOSEN_IDS, question))
            return
        except (GaveUp, RequestRefused) as failure:
            cause = str(failure).rstrip(".")
    raise TeacherError(
        f"distillation.distillation_loss.support=student_topk needs a server that scores {width} chosen ids at each "
        f"token, and the one at {connection.url} does not ({cause}). Serve the teacher with vLLM {CHOSEN_IDS_SINCE} or "
        f"later, started with --enable-scale-out --max-logprobs {width}; or set support=teacher_topk."
    )


async def _image_route(
    connection: TeacherConnection, service: Service, kind: str, route: str, question: Question, trial: ImageTrial
) -> str:
    scoring, question, causes = ROUTES[kind][route], replace(question, prompt=trial.prompt), []

    async def score(by: str, image: Any) -> TeacherReply:
        images = await IMAGE_ROUTES[kind][by](
            connection, question, Pictures([image], trial.token_id, trial.processor_options)
        )
        return scoring.read(question, await scoring.fetch(connection, replace(question, images=images)))

    for name in IMAGE_ROUTES[kind]:
        try:
            await service.call(partial(require_sight, partial(score, name)))
            return name
        except (GaveUp, RequestRefused) as failure:
            causes.append(f"as {name}: {str(failure).rstrip('.')}")
    flags = ", without --language-model-only, and with --enable-scale-out if it has that flag" * (kind == "vllm")
    raise TeacherError(
        f"The teacher at {connection.url} does not see the images that it is sent ({'; '.join(causes)}). Serve the "
        f"model with its vision tower{flags}; or set the teacher's images_key=[], and give it a caption by prompt_key."
    )
