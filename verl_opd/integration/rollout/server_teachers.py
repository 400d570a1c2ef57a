"""Teachers on inference servers, in verl's pool or behind a URL, as an agent worker sees them."""

import asyncio
from typing import Any
from uuid import uuid4

import numpy as np
import ray
import torch
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.core.symbols import from_server
from verl_opd.integration import batch_layout
from verl_opd.integration.rollout.pool_replies import SAMPLED_LOG_PROBS
from verl_opd.teachers.reply import TeacherError, TeacherReply, checked_reply
from verl_opd.teachers.server import ServerInfo, TeacherClient


class PoolClient:
    """`TeacherClient`'s interface on one of verl's own server clients."""

    def __init__(self, server: Any, engine: str, topk: int, retries: int) -> None:
        self._server, self._topk, self._retries = server, topk, retries
        self._engine_options = {"detokenize": False} if engine == "vllm" else {}  # SGLang has no such option
        self.retried = 0

    async def score(self, prompt_ids: list[int], response_ids: list[int], **media: Any) -> TeacherReply:
        attempt = 0
        while True:
            try:
                return await self._score_once(prompt_ids, response_ids, media)
            except ray.exceptions.RayActorError:
                raise
            except Exception as error:
                if attempt == self._retries:
                    raise TeacherError(f"The teacher pool failed {attempt + 1} times, last with: {error}") from error
            await asyncio.sleep(0.5 * 2**attempt)
            attempt += 1
            self.retried += 1

    async def _score_once(self, prompt_ids: list[int], response_ids: list[int], media: dict[str, Any]) -> TeacherReply:
        async def ask(topk: int) -> dict[str, list]:
            params = {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": topk} | self._engine_options
            ids = prompt_ids + response_ids
            output = await self._server.generate(uuid4().hex, prompt_ids=ids, sampling_params=params, **media)
            # A server that expands image placeholders differently would shift every score.
            if len(output.extra_fields["prompt_logprobs"]) != len(ids):
                raise TeacherError(f"{len(output.extra_fields['prompt_logprobs'])} scores for {len(ids)} tokens")
            return output.extra_fields

        reply, response = await ask(self._topk), slice(len(prompt_ids) - 1, -1)
        # A cluster that was running before the launch lacks the hook that keeps them.
        sampled = reply.get(SAMPLED_LOG_PROBS) or [row[0] for row in (await ask(0))["prompt_logprobs"]]
        return await asyncio.to_thread(
            checked_reply,
            reply["prompt_ids"][response],
            reply["prompt_logprobs"][response],
            sampled[response],
            self._topk,
        )


class ServerTeachers:
    def __init__(self, spec: RunSpec, pool_servers: dict[str, Any]) -> None:
        self._spec = spec
        requests, topk = spec.teacher_requests, spec.objective.topk
        self._clients: dict[int, Any] = {}
        for index, (teacher, model) in enumerate(zip(spec.teachers, spec.teacher_models, strict=True)):
            if teacher.placement.in_pool:
                self._clients[index] = PoolClient(
                    pool_servers[teacher.name], teacher.pool_engine, topk, requests.retries
                )
            elif teacher.url and model.server:
                self._clients[index] = TeacherClient(
                    teacher.url,
                    ServerInfo(**model.server),  # type: ignore[arg-type]
                    vocab_size=model.vocab_size,
                    topk=topk,
                    max_concurrency=requests.max_concurrency,
                    timeout=requests.timeout,
                    retries=requests.retries,
                )

    def take_retry_count(self) -> int:
        count = sum(client.retried for client in self._clients.values())
        for client in self._clients.values():
            client.retried = 0
        return count

    async def fields(self, index: int, prompt_ids: list[int], output: Any) -> dict[str, Tensor]:
        """Raises TeacherError once the retries are used up."""
        vocabulary = self._spec.vocabulary_of(index)
        # An id that only the student has would kill the server.
        prompt, response = (vocabulary.readable(torch.tensor(ids)) for ids in (prompt_ids, output.response_ids))
        sampled = torch.tensor(output.response_ids)
        media = {}
        if data := output.multi_modal_data:
            media = {f"{kind}_data": data.get(f"{kind}s") for kind in ("image", "video", "audio")}
            media |= {name: getattr(output, name) for name in ("mm_processor_kwargs", "mm_processor_output")}
        reply = await self._clients[index].score(prompt.tolist(), response.tolist(), **media)
        scores = from_server(
            torch.from_numpy(reply.top_ids.astype(np.int64)),
            torch.from_numpy(reply.top_log_probs),
            torch.where(vocabulary.is_stop(sampled) & bool(vocabulary.merged_ids), response, sampled),
            torch.from_numpy(reply.token_log_probs),
            vocabulary,
        )
        return batch_layout.teacher_fields(scores)
