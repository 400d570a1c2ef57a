"""Teachers on inference servers, in verl's pool or behind a URL, as an agent worker sees them."""

import math
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
import ray
import torch
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.core.symbols import SharedVocabulary, from_server
from verl_opd.errors import first_line, original_error
from verl_opd.integration.batch.score_fields import as_fields
from verl_opd.integration.rollout.pool_replies import SAMPLED_LOG_PROBS
from verl_opd.services.service import Service, Transient
from verl_opd.teachers.client import Limits, ScoringClient, UrlClient, off_the_event_loop
from verl_opd.teachers.probe import ServerInfo
from verl_opd.teachers.reply import TeacherError, TeacherReply, checked_reply

_VLLM_OPTIONS = {"detokenize": False, "flat_logprobs": True}


class PoolClient(ScoringClient):
    """Asks through one of verl's own server clients."""

    def __init__(self, name: str, server: Any, engine: str, vocab_size: int, topk: int, limits: Limits) -> None:
        super().__init__(f"the teacher {name} in the pool", vocab_size, topk, limits)
        self._server, self._engine_options = server, _VLLM_OPTIONS if engine == "vllm" else {}

    async def _ask(self, prompt: list[int], response: list[int], media: dict[str, Any]) -> TeacherReply:
        try:
            reply, rows = await self._generate(prompt + response, self._topk, media), slice(len(prompt) - 1, -1)
            if (sampled := reply.get(SAMPLED_LOG_PROBS)) is None:
                # A cluster that was running before the launch may lack the hook that keeps them.
                sampled = np.ravel((await self._generate(prompt + response, 0, media))["prompt_logprobs"])
            top = reply["prompt_ids"][rows], reply["prompt_logprobs"][rows]
            check = partial(checked_reply, from_two_passes=SAMPLED_LOG_PROBS not in reply)
            return await off_the_event_loop(check, *top, sampled[rows], response, self._topk)
        except ray.exceptions.RayActorError:
            raise  # verl never restarts a server, so there is nothing to wait for
        except Exception as error:
            raise Transient(first_line(original_error(error))) from error

    async def _generate(self, ids: list[int], topk: int, media: dict[str, Any]) -> dict[str, Any]:
        params = {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": topk} | self._engine_options
        output = await self._server.generate(uuid4().hex, prompt_ids=ids, sampling_params=params, **media)
        # A server that expands image placeholders differently would shift every score.
        if (count := len(output.extra_fields.get("prompt_logprobs", ()))) != len(ids):
            raise TeacherError(f"{count} scores for {len(ids)} tokens")
        return dict(output.extra_fields)


class ServerTeachers:
    def __init__(self, spec: RunSpec, pool_servers: dict[str, Any]) -> None:
        self._spec = spec
        limits, topk = spec.teacher_limits, spec.objective.topk
        self._clients: dict[int, ScoringClient] = {}
        for index, (teacher, model) in enumerate(zip(spec.teachers, spec.teacher_models, strict=True)):
            name, size = teacher.name, model.vocab_size
            if teacher.placement.in_pool:
                in_pool = replace(limits, requests=math.inf, tokens=limits.tokens * teacher.pool_replicas)
                self._clients[index] = PoolClient(name, pool_servers[name], teacher.pool_engine, size, topk, in_pool)
            elif teacher.url and model.server:
                info = ServerInfo(**model.server)
                self._clients[index] = UrlClient(name, teacher.url, teacher.api_key, info, size, topk, limits)

    @property
    def services(self) -> list[Service]:
        return [client.service for client in self._clients.values()]

    async def fields(self, index: int, prompt_ids: list[int], answer_ids: list[int], output: Any) -> dict[str, Tensor]:
        """Raises TeacherError if the server is well and still cannot score this sample."""
        vocabulary, sampled = self._spec.vocabulary_of(index), torch.tensor(answer_ids)
        # An id that only the student has would kill the server.
        prompt, response = vocabulary.readable(torch.tensor(prompt_ids)), vocabulary.readable(sampled)
        media = {}
        if data := output.multi_modal_data:
            media = {f"{kind}_data": data.get(f"{kind}s") for kind in ("image", "video", "audio")}
            # verl 0.9.0 and the main of August 2026 have only the first.
            names = ("mm_processor_kwargs", "mm_processor_output")
            media |= {name: getattr(output, name) for name in names if hasattr(output, name)}
        reply = await self._clients[index].score(prompt.numpy(), response.numpy(), **media)
        return await off_the_event_loop(reply_fields, reply, sampled, vocabulary)


def reply_fields(reply: TeacherReply, sampled: Tensor, vocabulary: SharedVocabulary) -> dict[str, Tensor]:
    is_merged_stop = vocabulary.is_stop(sampled) & bool(vocabulary.merged_ids)
    scores = from_server(
        torch.from_numpy(reply.top_ids.astype(np.int64)),
        torch.from_numpy(reply.top_log_probs),
        torch.where(is_merged_stop, vocabulary.readable(sampled), sampled),
        torch.from_numpy(reply.token_log_probs),
        vocabulary,
    )
    return as_fields(scores)
