"""A teacher on verl's rollout engines, on all the devices that the run would have for it."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import ray
from omegaconf import DictConfig, OmegaConf
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

from verl_opd.config.lookups import is_on_cpu
from verl_opd.config.teachers import Teacher, replica_width
from verl_opd.errors import UserError, first_line, original_error
from verl_opd.integration.launch.start import fit_ray_to_cpu
from verl_opd.integration.registries import import_user_libraries

_MOST_IN_FLIGHT = 8192
_MEMORY_SHARE_ALONE = 0.85


def engine_config(config: DictConfig, teacher: Teacher, longest_prompt: int, keeps_memory_share: bool) -> DictConfig:
    """A copy in which the teacher takes the student's place."""
    own = copy.deepcopy(config)
    OmegaConf.resolve(own)
    OmegaConf.set_struct(own, False)
    section, devices = own.actor_rollout_ref, own.distillation if teacher.placement.in_pool else own.trainer
    if teacher.placement.in_pool:
        section.rollout = OmegaConf.merge(section.rollout, own.distillation.teacher_models[teacher.name].inference)
    elif not keeps_memory_share:
        section.rollout.gpu_memory_utilization = _MEMORY_SHARE_ALONE
    path = str(teacher.model_path)
    shared = {key: section.model[key] for key in ("_target_", "trust_remote_code", "external_lib")}
    section.model = shared | {"path": os.path.abspath(path) if os.path.exists(path) else path}
    rollout, answer = section.rollout, config.actor_rollout_ref.rollout.response_length
    rollout.nnodes, rollout.n_gpus_per_node = max(1, devices.nnodes), devices.n_gpus_per_node
    rollout.prompt_length, rollout.response_length = longest_prompt, answer
    rollout.max_model_len = longest_prompt + answer
    rollout.load_format, rollout.mtp = "auto", OmegaConf.merge(rollout.mtp, {"enable": False})
    rollout.checkpoint_engine.backend, rollout.enable_rollout_routing_replay = "naive", False
    own.trainer.v1.trainer_mode = "sync"
    if _devices(own) % (width := replica_width(rollout)):
        key = teacher.setting("inference") if teacher.placement.in_pool else "actor_rollout_ref.rollout"
        raise UserError(
            f"A server of the teacher {teacher.name} takes {width} devices, and there are {_devices(own)}. "
            f"Set {key}.tensor_model_parallel_size=1."
        )
    return own


def _devices(config: DictConfig) -> int:
    return int(config.actor_rollout_ref.rollout.nnodes * config.actor_rollout_ref.rollout.n_gpus_per_node)


def requests_in_flight(config: DictConfig) -> int:
    rollout = config.actor_rollout_ref.rollout
    return min(_MOST_IN_FLIGHT, int(rollout.max_num_seqs) * _devices(config) // replica_width(rollout))


class _Engines:
    """A Ray actor, since verl picks its platform as a process starts, and the launch's environment is not the run's."""

    async def start(self, config: DictConfig) -> None:
        from verl.workers.rollout.llm_server import LLMServerManager

        import_user_libraries(config.actor_rollout_ref.model.external_lib)
        self._manager = await LLMServerManager.create(config=config)
        self._client = self._manager.get_client()

    async def generate(self, prompt: list[int], sampling: dict[str, Any]) -> list[int]:
        output = await self._client.generate(uuid4().hex, prompt_ids=prompt, sampling_params=sampling)
        if output.stop_reason in ("aborted", "abort") or not output.token_ids:
            raise RuntimeError("the engine broke its answer off")
        return list(output.token_ids)


@contextmanager
def started_engines(config: DictConfig, name: str) -> Iterator[Any]:
    if is_on_cpu(config):
        fit_ray_to_cpu(config)
    options: Any = OmegaConf.to_container(config.ray_kwargs.ray_init)
    environment = OmegaConf.merge(get_ppo_ray_runtime_env(config), options.get("runtime_env") or {})
    try:
        ray.init(**options | {"runtime_env": OmegaConf.to_container(environment)})
    except ConnectionError as error:
        raise UserError(f"Ray did not start: {first_line(error)}. Check ray_kwargs.ray_init.address.") from error
    try:
        if (present := ray.cluster_resources().get("GPU", 0)) < _devices(config) and config.trainer.device != "npu":
            raise UserError(
                f"The teacher {name} is to run on {_devices(config)} GPU(s), and Ray has {present:g}. Set "
                "trainer.n_gpus_per_node and trainer.nnodes, or those of distillation for a pool; or hardware=cpu."
            )
        engines = ray.remote(_Engines).options(max_concurrency=_MOST_IN_FLIGHT).remote()
        try:
            ray.get(engines.start.remote(config))
        except ray.exceptions.RayError as error:
            cause = first_line(original_error(error))
            raise UserError(f"The engines of the teacher {name} did not start: {cause}. See the log above.") from error
        yield engines
    finally:
        ray.shutdown()
