"""What happens in the driver, before and around a run."""

import copy
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards import apply_guards
from verl_opd.config.lookups import CPU_WEIGHT_TRANSPORT, TRAINER_PREFIX, has_preset, is_on_cpu
from verl_opd.config.paths import anchor_paths
from verl_opd.errors import UserError, original_error
from verl_opd.integration.launch.console import quiet_console
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.integration.plugin import PRESET_ENV, require_hooks
from verl_opd.runs.marker import marked

# `main_ppo` validates and then runs; reading the data once is enough.
_last_guarded: Any = None


def compose(overrides: Sequence[str]) -> Any:
    import hydra

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", list(overrides))


def check(overrides: Sequence[str]) -> str:
    """The plan of a launch that is not made."""
    from hydra.errors import HydraException

    try:
        config = compose(overrides)
    except HydraException as error:
        raise UserError(str(error).split("\nConfig search path")[0]) from None
    if not has_preset(config):
        raise UserError("No preset is selected. Add algorithm=opd, opd_pg, opd_grpo or dr_grpo, or a recipe=.")
    sys.path.insert(0, os.getcwd())  # as `python -m` does, so that the user's modules are found alike
    return _guarded(config, launching=False)


def _guarded(config: DictConfig, launching: bool) -> str:
    try:
        return apply_guards(config, VerlInspector(), launching)
    finally:
        require_hooks()  # the guards import the parts of verl that are hooked


def guard_launch(config: DictConfig) -> None:
    global _last_guarded
    if OmegaConf.to_container(config) == _last_guarded:
        return
    try:
        print(_guarded(config, launching=True), flush=True)
    except UserError as error:
        raise SystemExit(str(error)) from None
    _last_guarded = OmegaConf.to_container(config)


@contextmanager
def launched(config: DictConfig) -> Iterator[Any]:
    """Gives the config to run with. The caller's own stays fit to be launched again."""
    if has_preset(config):
        guard_launch(config)
    config = copy.deepcopy(config)
    if is_on_cpu(config):
        _fit_ray_to_cpu(config)
    try:
        with ExitStack() as stack:
            if has_preset(config):
                _start_preset(config, stack)
            yield config
    except UserError as error:
        raise SystemExit(f"verl-opd stopped: {original_error(error)}") from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None


def _start_preset(config: DictConfig, stack: ExitStack) -> None:
    correction = config.algorithm.rollout_correction
    correction.rollout_is = correction.rollout_is  # resolved now, since its default follows the mode's name
    config.trainer.v1.trainer_mode = TRAINER_PREFIX + config.trainer.v1.trainer_mode
    _set_worker_env(config, PRESET_ENV, "1")
    if config.trainer.quiet:
        OmegaConf.update(config, "ray_kwargs.ray_init.log_to_driver", False, force_add=True)
        OmegaConf.update(config, "ray_kwargs.ray_init.logging_level", "error", force_add=True)
        stack.enter_context(quiet_console(config.trainer.default_local_dir, config.trainer.total_training_steps))
    anchor_paths(config)
    marker = stack.enter_context(marked(config.trainer.default_local_dir))
    OmegaConf.update(config, "verl_opd.launch_marker", marker, force_add=True)
    if config.openenv.app:
        from verl_opd.environments.server import serve

        config.openenv.url = stack.enter_context(serve(config.openenv.app))


def _set_worker_env(config: DictConfig, name: str, value: str) -> None:
    OmegaConf.update(config, f"ray_kwargs.ray_init.runtime_env.env_vars.{name}", value, force_add=True)


def _fit_ray_to_cpu(config: DictConfig) -> None:
    if ray.is_initialized():
        raise SystemExit("hardware=cpu starts Ray with settings of its own. Do not call ray.init before run_ppo.")
    trainer, rollout, reward_model = config.trainer, config.actor_rollout_ref.rollout, config.reward.reward_model
    trainer.device = "cpu"  # verl has replaced it with what it found in this process
    if trainer.v1.trainer_mode == "separate_async":
        rollout.checkpoint_engine.backend = CPU_WEIGHT_TRANSPORT
    devices = sum(pool.nnodes * pool.n_gpus_per_node for pool in (trainer, rollout, config.distillation, reward_model))
    ray_init = config.ray_kwargs.ray_init
    if ray_init.get("address") in ("local", None):
        OmegaConf.update(config, "ray_kwargs.ray_init.num_gpus", devices, force_add=True)
        ray_init.num_cpus = max(ray_init.num_cpus or 0, 4 * devices + 16)
    else:
        ray_init.num_cpus = None  # a running cluster has counted its own
    # Ray would start one idle process for each logical CPU, and give each actor a single thread.
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    os.environ.setdefault("RAY_prestart_worker_first_driver", "0")
    if "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        _set_worker_env(config, "OMP_NUM_THREADS", str(max(1, cores // trainer.n_gpus_per_node)))
