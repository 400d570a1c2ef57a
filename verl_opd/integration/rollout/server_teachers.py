"""Teachers on inference servers, in verl's pool or behind a URL, as an agent worker sees them."""

import math
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.core.log_probs import NO_ID
from verl_opd.core.symbols import SharedVocabulary, SymbolScores, from_chosen_ids, from_server, ids_to_ask_for
from verl_opd.integration.batch.score_fields import as_fields
from verl_opd.integration.rollout.pool_client import PoolClient
from verl_opd.services.service import Service
from verl_opd.teachers.client import ScoringClient, UrlClient, off_the_event_loop
from verl_opd.teachers.probe import ServerInfo
from verl_opd.teachers.reply import TeacherReply
from verl_opd.teachers.trials import ImageTrial


class ServerTeachers:
    def __init__(self, spec: RunSpec, pool_servers: dict[str, Any], only: Container[int] | None = None) -> None:
        self._spec = spec
        limits, topk = spec.teacher_limits, spec.objective.topk
        self._clients: dict[int, ScoringClient] = {}
        for index, (teacher, model) in enumerate(zip(spec.teachers, spec.teacher_models, strict=True)):
            if only is not None and index not in only:
                continue
            name, size = teacher.name, model.vocab_size
            if teacher.placement.in_pool:
                in_pool = replace(limits, requests=math.inf, tokens=limits.tokens * teacher.pool_replicas)
                self._clients[index] = PoolClient(name, pool_servers[name], teacher.pool_engine, size, topk, in_pool)
            elif teacher.url and model.server:
                address = teacher.url, teacher.api_key, ServerInfo(**model.server)
                self._clients[index] = UrlClient(name, *address, size, topk, limits, model.image_token_id)

    @property
    def services(self) -> list[Service]:
        return [client.service for client in self._clients.values()]

    async def close(self) -> None:
        for client in self._clients.values():
            if isinstance(client, UrlClient):
                await client.close()

    async def try_the_pool(self, image_trial: Callable[[int], ImageTrial]) -> None:
        """The launch has tried those behind a URL."""
        spec = self._spec
        for index, client in self._clients.items():
            if isinstance(client, PoolClient) and index in spec.chosen_id_teachers:
                await client.try_chosen_ids(spec.vocabulary.ids_asked_with(spec.objective.topk))
            if isinstance(client, PoolClient) and spec.teacher_models[index].is_shown_images:
                await client.try_images(image_trial(index))

    async def fields(
        self, index: int, prompt_ids: list[int], answer_ids: list[int], media: dict[str, Any]
    ) -> dict[str, Tensor]:
        """This and `at_symbols` raise TeacherError if the server is well and still cannot score this sample."""
        vocabulary, sampled = self._spec.vocabulary_of(index), torch.tensor(answer_ids)
        reply = await self._clients[index].score(*_readable(vocabulary, torch.tensor(prompt_ids), sampled), **media)
        return await off_the_event_loop(reply_fields, reply, sampled, vocabulary)

    async def at_symbols(
        self, index: int, prompt: Tensor, answer: Tensor, is_live: Tensor, symbols: Tensor, media: dict[str, Any]
    ) -> SymbolScores:
        """`symbols` and the result are at the answer's live tokens."""
        vocabulary, sampled = self._spec.vocabulary_of(index), answer[is_live]
        asked = ids_to_ask_for(symbols, sampled, vocabulary)
        chosen = asked.new_full((len(answer), asked.shape[1]), NO_ID).index_put_((is_live,), asked)
        reply = await self._clients[index].score_chosen(*_readable(vocabulary, prompt, answer), chosen.numpy(), **media)
        return await off_the_event_loop(from_chosen_ids, symbols, torch.from_numpy(reply)[is_live], sampled, vocabulary)


def _readable(vocabulary: SharedVocabulary, prompt: Tensor, answer: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """An id that only the student has would kill the server."""
    return vocabulary.readable(prompt).numpy(), vocabulary.readable(answer).numpy()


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
