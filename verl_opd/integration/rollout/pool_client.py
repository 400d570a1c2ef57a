"""Scores responses with a teacher in verl's pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
import ray

from verl_opd.errors import UserError, first_line, original_error
from verl_opd.integration.rollout.pool_replies import CHOSEN_LOG_PROBS, SAMPLED_LOG_PROBS
from verl_opd.services.service import Transient
from verl_opd.teachers.client import Limits, ScoringClient, off_the_event_loop
from verl_opd.teachers.reply import TeacherError, TeacherReply, checked_chosen, checked_reply
from verl_opd.teachers.routes import chosen_ids_options
from verl_opd.teachers.trials import CHOSEN_IDS_SINCE, PROBE_IDS, ImageTrial, chosen_ids_for_trial, require_sight

_VLLM_OPTIONS = {"detokenize": False, "flat_logprobs": True}


class PoolClient(ScoringClient):
    """Asks through one of verl's own server clients."""

    def __init__(self, name: str, server: Any, engine: str, vocab_size: int, topk: int, limits: Limits) -> None:
        super().__init__(f"the teacher {name} in the pool", vocab_size, topk, limits)
        self._server, self._engine_options = server, _VLLM_OPTIONS if engine == "vllm" else {}

    async def _ask(self, prompt: list[int], response: list[int], media: dict[str, Any]) -> TeacherReply:
        with _failures_are_transient():
            reply, rows = await self._top(prompt + response, self._topk, media), slice(len(prompt) - 1, -1)
            if (sampled := reply.get(SAMPLED_LOG_PROBS)) is None:
                # A cluster that was running before the launch may lack the hook that keeps them.
                sampled = np.ravel((await self._top(prompt + response, 0, media))["prompt_logprobs"])
            top = reply["prompt_ids"][rows], reply["prompt_logprobs"][rows]
            check = partial(checked_reply, from_two_passes=SAMPLED_LOG_PROBS not in reply)
            return await off_the_event_loop(check, *top, sampled[rows], response, self._topk)

    async def _ask_for_chosen(
        self, prompt: list[int], response: list[int], chosen: np.ndarray, media: dict[str, Any]
    ) -> np.ndarray:
        with _failures_are_transient():
            reply = await self._generate(prompt + response, chosen_ids_options(prompt, chosen), media)
            if CHOSEN_LOG_PROBS not in reply:
                raise TeacherError(f"the reply has no {CHOSEN_LOG_PROBS}")
            return await off_the_event_loop(checked_chosen, reply[CHOSEN_LOG_PROBS], chosen)

    async def _top(self, ids: list[int], topk: int, media: dict[str, Any]) -> dict[str, Any]:
        reply = await self._generate(ids, {"prompt_logprobs": topk}, media)
        # A server that expands image placeholders differently would shift every score.
        if (count := len(reply.get("prompt_logprobs", ()))) != len(ids):
            raise TeacherError(f"{count} scores for {len(ids)} tokens")
        return reply

    async def _generate(self, ids: list[int], options: dict[str, Any], media: dict[str, Any]) -> dict[str, Any]:
        params = {"max_tokens": 1, "temperature": 1.0} | options | self._engine_options
        output = await self._server.generate(uuid4().hex, prompt_ids=ids, sampling_params=params, **media)
        return dict(output.extra_fields)

    async def try_chosen_ids(self, width: int) -> None:
        try:
            await self._ask_for_chosen(PROBE_IDS[:2], PROBE_IDS[2:], chosen_ids_for_trial(width), {})
        except Transient as failure:
            raise UserError(
                f"distillation.distillation_loss.support=student_topk needs servers that score chosen ids, and "
                f"{self.service.name} does not: {failure}. It needs vLLM {CHOSEN_IDS_SINCE} or later with its V2 model "
                "runner. Otherwise set the teacher's placement=dedicated, or support=teacher_topk."
            ) from None

    async def try_images(self, trial: ImageTrial) -> None:
        options = {"mm_processor_kwargs": trial.processor_options}
        try:
            await require_sight(lambda image: self._ask(trial.prompt, PROBE_IDS[2:], {"image_data": [image]} | options))
        except Transient as failure:
            raise UserError(
                f"The run has images for {self.service.name}, which does not see them: {failure}. Check its "
                "inference.engine_kwargs, or set its placement=colocated or dedicated."
            ) from None


@contextmanager
def _failures_are_transient() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayActorError:
        raise  # verl never restarts a server, so there is nothing to wait for
    except Exception as error:
        raise Transient(first_line(original_error(error))) from error
