"""How a launch's config differs from the one that a checkpoint was trained with."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.lookups import filters_groups, is_on_cpu
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.secrecy import hide_secrets

# A stored config is the trainer's. The launch and verl have filled these in, or they only choose the checkpoint.
_NOT_SETTINGS = re.compile(
    r"verl_opd\.(?!preset).*|.*\._target_|.*\.optim\.total_training_steps|transfer_queue\.enable"
    r"|.*\.agent_loop_manager_class"  # always ours, in whichever module its release had it
    r"|(custom_reward_function|reward_model|sandbox_fusion)\..*"  # verl's former keys, which it does not read
    r"|trainer\.(device|resume_mode|resume_from_path)"
    r"|ray_kwargs\.ray_init\.(num_cpus|log_to_driver|logging_level|runtime_env\.env_vars\.VERL_OPD_\w+)"
)
FORMER_CPU_TRANSPORT = "cpu_file"  # the `checkpoint_engine.backend` that earlier releases stored
_SET_FOR_THE_CPU = re.compile(r"ray_kwargs\.ray_init\.(num_gpus|runtime_env\.env_vars\.OMP_NUM_THREADS)")


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    now: Any


def keys_under(*patterns: str) -> re.Pattern[str]:
    """Each pattern matches a key and all that are below it."""
    return re.compile(rf"({'|'.join(patterns)})(\..*)?")


def settings_of(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value. A list is one value."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from settings_of(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def changes_since(stored: Mapping[str, Any], config: DictConfig, defaults: Mapping[str, Any]) -> list[Change]:
    """`defaults` stand in for the keys that the release which stored the config did not have."""
    resolved: Any = OmegaConf.to_container(config, resolve=True)
    typed: Any = OmegaConf.to_container(config)
    of_a_teacher = defaults["distillation"]["teacher_models"][DEFAULT_NAME]
    teachers = dict.fromkeys((stored.get("distillation") or {}).get("teacher_models") or (), of_a_teacher)
    before = dict(settings_of(defaults)) | dict(settings_of(teachers, "distillation.teacher_models."))
    before |= settings_of(hide_secrets(stored))
    now = dict(settings_of(hide_secrets(resolved)))
    changes = [
        Change(key, before.get(key), now.get(key))
        for key in now | before
        if not is_same_value(before.get(key), now.get(key)) and not _is_filled_in(key, before.get(key), config)
    ]
    # A key that only repeats another one through `${...}` is no change of its own.
    copies = now.keys() - {key for key, value in settings_of(typed) if "${" not in str(value)}
    direct = [(change.before, change.now) for change in changes if change.key not in copies]
    return [change for change in changes if change.key not in copies or (change.before, change.now) not in direct]


def is_same_value(before: Any, now: Any) -> bool:
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(is_same_value, before, now))
    if isinstance(before, str) and isinstance(now, str):  # a launch stores its paths as absolute ones
        return before == now or _as_path(before) == _as_path(now)
    return bool(before == now)


def _as_path(text: str) -> str:
    return os.path.realpath(text.removeprefix("file://"))


def _is_filled_in(key: str, before: Any, config: DictConfig) -> bool:
    if key == "data.gen_batch_size":
        return before == 1 and config.data.gen_batch_size is None
    if key == "algorithm.filter_groups.metric":  # its default is not the same in every verl
        return not filters_groups(config)
    if key == "openenv.url":
        return bool(config.openenv.app)
    if key in ("reward.reward_model.nnodes", "reward.reward_model.n_gpus_per_node"):
        return not config.reward.reward_model.enable_resource_pool
    if is_on_cpu(config) and (_SET_FOR_THE_CPU.fullmatch(key) or before == FORMER_CPU_TRANSPORT):
        return True
    return not is_a_setting(key)


def is_a_setting(key: str) -> bool:
    return not _NOT_SETTINGS.fullmatch(key)
