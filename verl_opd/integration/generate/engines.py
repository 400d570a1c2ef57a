"""A teacher that writes answers on verl's rollout engines."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import ray
from omegaconf import DictConfig

from verl_opd.config.guards.engine_rules import why_missing
from verl_opd.errors import UserError
from verl_opd.integration.standalone.engines import MOST_IN_FLIGHT, Engines, start_engines, started_ray


class _Writer(Engines):
    async def generate(self, prompt: list[int], sampling: dict[str, Any]) -> list[int]:
        output = await self.client.generate(uuid4().hex, prompt_ids=prompt, sampling_params=sampling)
        if output.stop_reason in ("aborted", "abort") or not output.token_ids:
            raise RuntimeError("the engine broke its answer off")
        return list(output.token_ids)


@contextmanager
def started_engines(config: DictConfig, name: str, key: str) -> Iterator[Any]:
    """`key` is that of the settings which chose the engine."""
    if missing := why_missing(key, config.actor_rollout_ref.rollout.name):
        raise UserError(missing)
    with started_ray(config, f"the teacher {name}"):
        writer = ray.remote(_Writer).options(max_concurrency=MOST_IN_FLIGHT).remote()
        start_engines(writer, config, f"the teacher {name}")
        yield writer
