"""One model on verl's rollout engines, with no trainer, on all the devices that the run would have for it."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

from verl_opd.config.contexts import context_for, served_context
from verl_opd.config.devices import demand_of_engines
from verl_opd.config.guards.engine_rules import WIDTH, chooses_pool_width
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ROLLOUT
from verl_opd.config.guards.sampler_rules import has_custom_loop
from verl_opd.config.lookups import TRANSFORMERS_ROLLOUT, is_on_cpu
from verl_opd.config.memory.cards import GIB, card_of, usable_in_share
from verl_opd.config.memory.engines import bytes_of
from verl_opd.config.memory.shapes import shape_of
from verl_opd.config.memory.widths import tensor_parallel_size
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.teachers import Teacher, replica_width
from verl_opd.errors import UserError, first_line, original_error, printable
from verl_opd.integration.cluster.reservations import devices_reserved
from verl_opd.integration.launch.cluster import count_enough_cpus
from verl_opd.integration.launch.loopback import on_loopback_if_alone
from verl_opd.integration.launch.start import fit_ray_to_cpu
from verl_opd.integration.launch.waiting import room_awaited
from verl_opd.integration.registries.user_libraries import import_user_libraries
from verl_opd.integration.repairs.master_port import reserve_master_ports

MOST_IN_FLIGHT = 8192
_MEMORY_SHARE_ALONE = 0.85
_UNSEEN_CARD = 40 * GIB  # from a machine without GPUs. Too small a guess costs only some speed.


def engine_config(
    config: DictConfig, facts: Facts, teacher: Teacher | None, longest_prompt: int, overrides: Sequence[str]
) -> DictConfig:
    """A copy in which the teacher takes the student's place. With None, it is the student without its adapter."""
    files = facts.teacher_files[teacher.name] if teacher else facts.student
    assert files
    settings = copy.deepcopy(config)
    OmegaConf.resolve(settings)
    OmegaConf.set_struct(settings, False)
    pooled = teacher if teacher and teacher.placement.in_pool else None
    section = settings.actor_rollout_ref
    devices = settings.distillation if teacher and teacher.placement.has_devices else settings.trainer
    if pooled:
        section.rollout = OmegaConf.merge(section.rollout, settings.distillation.teacher_models[pooled.name].inference)
    elif not _sets(overrides, f"{ROLLOUT}.gpu_memory_utilization"):
        section.rollout.gpu_memory_utilization = _MEMORY_SHARE_ALONE
    if teacher:
        path = str(teacher.model_path)
        shared = {key: section.model[key] for key in ("_target_", "trust_remote_code", "external_lib")}
        section.model = shared | {"path": os.path.abspath(path) if os.path.exists(path) else path}
        section.model.tokenizer_path = None
    else:
        section.model.lora_rank = section.model.lora.rank = 0
        section.model.lora_adapter_path = section.model.lora.adapter_path = None
    rollout, answer = section.rollout, config.actor_rollout_ref.rollout.response_length
    rollout.nnodes, rollout.n_gpus_per_node = max(1, devices.nnodes), devices.n_gpus_per_node
    rollout.prompt_length, rollout.response_length = longest_prompt, answer
    rollout.max_model_len = _context(config, facts, teacher, rollout, files)
    rollout.load_format, rollout.mtp = "auto", OmegaConf.merge(rollout.mtp, {"enable": False})
    rollout.checkpoint_engine.backend, rollout.enable_rollout_routing_replay = "naive", False
    settings.trainer.v1.trainer_mode = "sync"
    if teacher and teacher.url:
        return settings
    if not _keeps_its_width(facts, teacher, rollout, overrides):
        _spread(rollout, files, card_of(config) or _UNSEEN_CARD)
    if devices_of(settings) % (width := replica_width(rollout)):
        whom = f"teacher {teacher.name}" if teacher else "student"
        raise UserError(
            f"A server of the {whom} takes {width} devices, and there are {devices_of(settings)}. "
            f"Set {pooled.setting('inference') if pooled else ROLLOUT}.{WIDTH}=1."
        )
    return settings


def _sets(overrides: Sequence[str], key: str) -> bool:
    return any(each.lstrip("+").startswith(f"{key}=") for each in overrides)


def _context(config: DictConfig, facts: Facts, teacher: Teacher | None, rollout: DictConfig, files: ModelFiles) -> int:
    tokens = rollout.prompt_length + rollout.response_length
    if teacher and teacher.url:
        return int(tokens)
    students = facts.asked.actor_rollout_ref.rollout
    if students.max_model_len and not teacher and rollout.prompt_length == students.prompt_length:
        return int(students.max_model_len)  # as in the run's own validation
    if has_custom_loop(config, facts):
        tokens = max(tokens, students.max_model_len or files.context_length or 0)
    return context_for(tokens, rollout.name, files)


def _keeps_its_width(facts: Facts, teacher: Teacher | None, rollout: DictConfig, overrides: Sequence[str]) -> bool:
    """A size that a recipe or a stored run has for the student says nothing of what its teacher needs."""
    is_laid_out = rollout.data_parallel_size * rollout.expert_parallel_size > 1 or rollout.disaggregation.enabled
    if rollout.name == TRANSFORMERS_ROLLOUT or is_on_cpu(facts.asked) or is_laid_out:
        return True
    if teacher and teacher.placement.in_pool:
        return chooses_pool_width(facts, teacher.name)
    if teacher:
        return _sets(overrides, f"{ROLLOUT}.{WIDTH}")
    return not facts.is_left_at(f"{ROLLOUT}.{WIDTH}", 1)


def _spread(rollout: DictConfig, files: ModelFiles, card: float) -> None:
    """Devices that make up no whole server stay unused."""
    try:
        shape = shape_of(files.skeleton())
    except Exception:  # a model's own code may not build without weights
        return
    room, per_node = usable_in_share(card, rollout.gpu_memory_utilization), rollout.n_gpus_per_node
    width = tensor_parallel_size(shape, bytes_of(rollout.dtype), rollout.max_model_len, room, per_node, rollout.nnodes)
    rollout[WIDTH] = width
    if width <= per_node:
        rollout.n_gpus_per_node -= per_node % width
    else:
        rollout.nnodes -= rollout.nnodes % (width // per_node)


def room_of(config: DictConfig, teacher: Teacher, files: ModelFiles) -> int | None:
    """The most tokens of a prompt and its answer that the teacher's engines can be started for."""
    engine = teacher.pool_engine if teacher.placement.in_pool else config.actor_rollout_ref.rollout.name
    return served_context(engine, files)


def devices_of(config: DictConfig) -> int:
    return int(config.actor_rollout_ref.rollout.nnodes * config.actor_rollout_ref.rollout.n_gpus_per_node)


def requests_in_flight(config: DictConfig) -> int:
    rollout = config.actor_rollout_ref.rollout
    return min(MOST_IN_FLIGHT, int(rollout.max_num_seqs) * devices_of(config) // replica_width(rollout))


class Engines:
    """A Ray actor, since verl picks its platform as a process starts, and the launch's environment is not the run's."""

    async def start(self, config: DictConfig) -> None:
        from verl.single_controller.ray import base
        from verl.workers.rollout.llm_server import LLMServerManager

        reserve_master_ports(base)
        import_user_libraries(config.actor_rollout_ref.model.external_lib)
        with devices_reserved(cpus_per_device=1):
            self.manager = await LLMServerManager.create(config=config)
        self.client = self.manager.get_client()


def start_engines(actor: Any, config: DictConfig, whom: str) -> None:
    try:
        ray.get(actor.start.remote(config))
    except ray.exceptions.RayError as error:
        # An actor that dies in its constructor leaves only the text of its traceback.
        raised = re.findall(r"^[\w.]+Error: .*[^.\n]", str(original_error(error)), re.MULTILINE)
        cause = printable(raised[-1] if raised else first_line(original_error(error)))
        raise UserError(f"The engines of {whom} did not start: {cause}. See the log above.") from error


@contextmanager
def started_ray(config: DictConfig, whom: str) -> Iterator[None]:
    """With room for the engines of this config."""
    if is_on_cpu(config):
        fit_ray_to_cpu(config)
    demand = demand_of_engines(config, whom)
    count_enough_cpus(config, demand.cpus)
    options: Any = OmegaConf.to_container(config.ray_kwargs.ray_init)
    environment = OmegaConf.merge(get_ppo_ray_runtime_env(config), options.get("runtime_env") or {})
    with on_loopback_if_alone(config):
        try:
            ray.init(**options | {"runtime_env": OmegaConf.to_container(environment)})
        except ConnectionError as error:
            raise UserError(f"Ray did not start: {first_line(error)}. Check ray_kwargs.ray_init.address.") from error
        try:
            with room_awaited(demand):
                yield
        finally:
            ray.shutdown()
