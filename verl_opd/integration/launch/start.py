"""What happens in the driver, before and around a run."""

import copy
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from ray.runtime_env import RuntimeEnv

from verl_opd.config.code_files import keep_copies
from verl_opd.config.devices import demand_of_training
from verl_opd.config.fingerprints import settings_naming_files
from verl_opd.config.guards import Guarded, apply_guards
from verl_opd.config.guards.resume_rules import parts_loaded
from verl_opd.config.lookups import TRAINER_PREFIX, has_preset, is_on_cpu
from verl_opd.config.paths import anchor_paths, anchor_paths_and_keep_links
from verl_opd.config.spec import resume_of
from verl_opd.config.stored import store_asked
from verl_opd.config.teachers import teachers_of
from verl_opd.errors import UserError, original_error
from verl_opd.integration.cluster.stop_request import ask_to_stop
from verl_opd.integration.launch.cluster import count_enough_cpus, starts_own_ray
from verl_opd.integration.launch.composing import compose_trials
from verl_opd.integration.launch.console import quiet_console, quiet_ray
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.integration.launch.loopback import on_loopback_if_alone
from verl_opd.integration.launch.own_ray import own_ray
from verl_opd.integration.launch.sweep import as_a_trial, is_sweeping
from verl_opd.integration.launch.waiting import room_awaited
from verl_opd.integration.plugin import PRESET_ENV, hooks_required
from verl_opd.integration.replacing import replaced
from verl_opd.runs.history import open_evaluation, open_run
from verl_opd.runs.lock import locked
from verl_opd.runs.marker import marked
from verl_opd.runs.resume import newest_whole
from verl_opd.runs.signals import StopSignals

# `main_ppo` validates and then runs; reading the data once is enough.
_last_guarded: tuple[Any, Guarded] | None = None


def check(overrides: Sequence[str]) -> str:
    """The plan of a launch that is not made, or of each trial of a sweep."""
    return "\n\n".join(_guarded(config, launching=False).plan for config in compose_trials(overrides))


def _guarded(config: DictConfig, launching: bool) -> Guarded:
    with hooks_required():
        return apply_guards(config, VerlInspector(), launching)


def guard_launch(config: DictConfig) -> Guarded:
    global _last_guarded
    tree = OmegaConf.to_container(config)
    if not (_last_guarded and _last_guarded[0] == tree):
        try:
            _last_guarded = tree, _guarded(as_a_trial(config) if is_sweeping() else config, launching=True)
        except UserError as error:
            raise _failure(str(error)) from None
        print(_last_guarded[1].plan, flush=True)
    return _last_guarded[1]


def _failure(message: str) -> BaseException:
    """Hydra goes on to a sweep's next trial after an exception, and raises the first one at the end."""
    if not is_sweeping():
        return SystemExit(message)
    print(message, file=sys.stderr, flush=True)
    return UserError(message)


@contextmanager
def launched(config: DictConfig) -> Iterator[Any]:
    """Gives the config to run with. The caller's own stays fit to be launched again."""
    global _last_guarded
    guarded = guard_launch(config) if has_preset(config) else None
    _last_guarded = None  # the run changes its folder, and with it the plan
    config = guarded.config if guarded else copy.deepcopy(config)
    if is_on_cpu(config):
        fit_ray_to_cpu(config)
    if config.transfer_queue.enable:
        _set_worker_env(config, "TRANSFER_QUEUE_ENABLE", "1")  # verl 0.9.0 fails to add it beside other variables
    demand = demand_of_training(config) if guarded else None  # before the mode gets our prefix
    if demand:
        count_enough_cpus(config, demand.cpus)
    signals = StopSignals(lambda name: ask_to_stop(config.verl_opd.launch_marker, name))
    try:
        with ExitStack() as stack:
            if guarded:
                _start_preset(config, guarded.asked, stack)
                stack.enter_context(signals.handled())
                stack.enter_context(on_loopback_if_alone(config))
            with own_ray(signals.take_back, room_awaited(demand) if demand else nullcontext()):
                yield config
    except UserError as error:
        message = f"verl-opd stopped: {original_error(error)}"
        if not signals.received:
            raise _failure(message) from None
        print(message, file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(signals.exit_status) from None
    except Exception:
        if not signals.received:
            raise
        traceback.print_exc()
    if signals.received:
        raise SystemExit(signals.exit_status)


def hooked_in_a_running_ray(config: DictConfig, runner: Any) -> AbstractContextManager[None]:
    """verl ignores `runtime_env` once a script has called `ray.init`. The runner's processes inherit its own."""
    if not (has_preset(config) and ray.is_initialized() and isinstance(runner, ray.actor.ActorClass)):
        return nullcontext()
    environment = dict(runner._default_options.get("runtime_env") or {})
    environment["env_vars"] = environment.get("env_vars", {}) | {PRESET_ENV: "1"}
    return replaced(runner, "_default_options", runner._default_options | {"runtime_env": RuntimeEnv(**environment)})


def _start_preset(config: DictConfig, asked: DictConfig, stack: ExitStack) -> None:
    correction = config.algorithm.rollout_correction
    correction.rollout_is = correction.rollout_is  # resolved now, since its default follows the mode's name
    config.trainer.v1.trainer_mode = TRAINER_PREFIX + config.trainer.v1.trainer_mode
    _set_worker_env(config, PRESET_ENV, "1")
    records = _open_folder(config, stack)
    if config.trainer.quiet:
        quiet_ray(config)
        stack.enter_context(quiet_console(str(records), config.trainer.total_training_steps))
    teachers = teachers_of(config)
    anchor_paths(config, teachers)
    anchor_paths_and_keep_links(asked, teachers)
    store_asked(asked, records)
    config.verl_opd.code = keep_copies(settings_naming_files(config), records)
    config.verl_opd.launch_marker = stack.enter_context(marked(config.trainer.default_local_dir))
    if config.openenv.app:
        from verl_opd.environments.server import serve

        config.openenv.url = stack.enter_context(serve(config.openenv.app))


def _open_folder(config: DictConfig, stack: ExitStack) -> Path:
    """Gives the folder of this launch's records."""
    folder, resume = Path(config.trainer.default_local_dir), resume_of(config)
    if config.trainer.val_only:
        records = open_evaluation(folder)
        config.verl_opd.evaluation_dir = str(records.relative_to(folder))
        return records
    stack.enter_context(locked(folder))
    checkpoint = resume.checkpoint if resume else None
    if config.trainer.resume_mode == "auto" and newest_whole(folder, parts_loaded(config))[0] != checkpoint:
        raise UserError(f"Another run changed the checkpoints in {folder} after the plan was made. Launch again.")
    open_run(folder, checkpoint)
    return folder


def _set_worker_env(config: DictConfig, name: str, value: str) -> None:
    OmegaConf.update(config, f"ray_kwargs.ray_init.runtime_env.env_vars.{name}", value, force_add=True)


def fit_ray_to_cpu(config: DictConfig) -> None:
    if ray.is_initialized():
        raise SystemExit("hardware=cpu starts Ray with settings of its own. Do not call ray.init before run_ppo.")
    trainer, rollout, reward_model = config.trainer, config.actor_rollout_ref.rollout, config.reward.reward_model
    trainer.device = "cpu"  # verl has replaced it with what it found in this process
    devices = sum(pool.nnodes * pool.n_gpus_per_node for pool in (trainer, rollout, config.distillation, reward_model))
    if starts_own_ray(config):
        OmegaConf.update(config, "ray_kwargs.ray_init.num_gpus", devices, force_add=True)
    if not has_preset(config):
        count_enough_cpus(config, 4 * devices + 16)  # what verl reserves if it is left to itself
    # Ray would start one idle process for each logical CPU, and give each actor a single thread.
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    os.environ.setdefault("RAY_prestart_worker_first_driver", "0")
    if "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        _set_worker_env(config, "OMP_NUM_THREADS", str(max(1, cores // trainer.n_gpus_per_node)))
