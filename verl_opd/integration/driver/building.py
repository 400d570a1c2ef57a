"""Has verl build what the run needs: our workers, and a teacher pool or a reference model only if one is used."""

from collections.abc import Iterator
from contextlib import contextmanager

import ray
from omegaconf import DictConfig
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1 import trainer_base
from verl.utils.config import omega_conf_to_dataclass

from verl_opd.config.devices import cpus_per_device
from verl_opd.config.spec import EnvironmentSpec, RunSpec, spec_of
from verl_opd.errors import UserError
from verl_opd.integration.cluster.reservations import devices_reserved
from verl_opd.integration.plugin import require_hooks
from verl_opd.integration.registries.user_libraries import import_user_libraries
from verl_opd.integration.repairs.padding_rows import shorten_padding_rows
from verl_opd.integration.repairs.separate_async_logger import silence_faulty_log_call
from verl_opd.integration.replacing import replaced
from verl_opd.integration.rollout.prompt_filter import data_sets_of_whole_prompts
from verl_opd.integration.rollout.reward_actor import RewardManager
from verl_opd.integration.worker.actor import worker_class
from verl_opd.objectives.needs import Input
from verl_opd.runs.marker import require_marker


def checked_spec(config: DictConfig) -> RunSpec:
    """Checks what the launch could not: this process, its node, and the cluster."""
    require_hooks()
    import_user_libraries(config.actor_rollout_ref.model.external_lib)
    spec = spec_of(config)
    require_marker(spec.launch_marker)
    for function in spec.objective.batch_functions:
        function.load()  # this node may not see its file
    _require_one_node_for_own_environment(spec.environment)
    return spec


def _require_one_node_for_own_environment(environment: EnvironmentSpec | None) -> None:
    """A cluster may have more nodes than the config asks for, and verl puts agent workers on all of them."""
    if not (environment and environment.app):
        return
    if (nodes := sum(node["Alive"] and node["Resources"].get("CPU", 0) > 0 for node in ray.nodes())) > 1:
        raise UserError(
            f"openenv.app is served on one machine's loopback, and this Ray cluster has {nodes} nodes. "
            "Start the server yourself, and set openenv.app=null and openenv.url to its address."
        )


@contextmanager
def set_up(trainer: trainer_base.PPOTrainer, spec: RunSpec) -> Iterator[list[str]]:
    """Surrounds verl's `init`. Gives the warnings about the data, which wait until the run's step is known."""
    config, data_warnings = trainer.config, list[str]()
    trainer.use_teacher_policy = any(teacher.placement.in_pool for teacher in spec.teachers)
    trainer.use_reference_policy = spec.objective.need_of(Input.REFERENCE) is not None
    silence_faulty_log_call()
    rollout = config.actor_rollout_ref.rollout
    shorten_padding_rows(rollout.prompt_length + rollout.response_length)
    with (
        devices_reserved(cpus_per_device(config)),
        data_sets_of_whole_prompts(config, data_warnings.append),
        replaced(trainer_base, "RewardLoopManager", RewardManager),
        replaced(config.trainer, "resume_mode", "disable"),  # the run loads the checkpoint that the guards chose
    ):
        yield data_warnings
    trainer.distillation_config = omega_conf_to_dataclass(config.distillation)


@contextmanager
def pools_and_workers(trainer: trainer_base.PPOTrainer, spec: RunSpec) -> Iterator[None]:
    # These two tell verl whether to make room for a teacher pool and for a reference model.
    with (
        replaced(trainer.config.distillation, "enabled", any(each.placement.has_devices for each in spec.teachers)),
        replaced(trainer_base, "need_reference_policy", lambda config: trainer.use_reference_policy),
    ):
        yield
    for role, stock in trainer.role_worker_mapping.items():
        if role != Role.Critic:
            trainer.role_worker_mapping[role] = ray.remote(worker_class(stock.__ray_actor_class__, spec))
