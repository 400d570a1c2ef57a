"""A run folder's `config.yaml`: what the user asked for, so that an override does there what it did on the command."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from verl_opd.config.changes import FORMER_CPU_TRANSPORT, settings_of
from verl_opd.config.lookups import (
    AGENT_MANAGER,
    TEMPERED_LOG_PROBS,
    is_megatron,
    is_on_cpu,
    validates,
)
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.config.wording import as_literal
from verl_opd.paths import CONFIGS
from verl_opd.runs.folder import FORMAT_VERSION, check_format_version
from verl_opd.runs.history import CONFIG_FILE
from verl_opd.runs.versioned import write_whole
from verl_opd.secrecy import hide_secrets

_ASKED = ("preset", "trial", "typed", "strategies", "stale_rollouts")  # of the keys under `verl_opd`
_ROLLOUT, _FOLDER = "actor_rollout_ref.rollout", "trainer.default_local_dir"
# Gives verl's own defaults with their `${...}`, for Megatron or else for FSDP.
VerlsDefaults = Callable[[bool], dict[str, Any]]


def store_asked(asked: DictConfig, folder: Path) -> None:
    tree: Any = OmegaConf.to_container(asked)
    tree["verl_opd"]["version"] = FORMAT_VERSION
    write_whole(folder / CONFIG_FILE, OmegaConf.to_yaml(hide_secrets(tree)))


def as_asked(config: DictConfig, verls_defaults: VerlsDefaults) -> DictConfig:
    asked = copy.deepcopy(config)
    open_stored(asked, verls_defaults)
    return asked


def open_stored(config: DictConfig, verls_defaults: VerlsDefaults) -> None:
    """Earlier releases stored the config as it ran. Before any override, that is turned back as far as it can be."""
    with open_dict(config):
        check_format_version(config.verl_opd.pop("version", FORMAT_VERSION), Path(CONFIG_FILE))
        if config.verl_opd.get("facts"):
            defaults = _defaults_of(config, verls_defaults)
            for key, value in list(_as_before_the_guards(config, defaults)):
                OmegaConf.update(config, key, value)
            config.verl_opd = {key: config.verl_opd[key] for key in _ASKED if key in config.verl_opd}
            _restore_links(config, defaults)


def _defaults_of(config: DictConfig, verls_defaults: VerlsDefaults) -> Any:
    preset = config.verl_opd.preset
    names = ["opd_parts/keys", "opd_parts/base", f"algorithm/{preset}"]
    ours = [OmegaConf.load(file) for name in names if (file := CONFIGS / f"{name}.yaml").exists()]
    return OmegaConf.merge(verls_defaults(is_megatron(config)), *ours)


def _as_before_the_guards(config: DictConfig, defaults: DictConfig) -> Iterator[tuple[str, Any]]:
    """Values that a launch wrote, and that would outlive the settings from which they followed."""
    data, trainer, section = config.data, config.trainer, config.actor_rollout_ref
    stands_in = data.val_files == data.train_files and data.val_max_samples == data.train_batch_size
    if stands_in and not validates(config):
        keys = "data.val_files", "data.val_max_samples", "trainer.val_before_train"
        yield from ((key, OmegaConf.select(defaults, key)) for key in keys)
    if data.gen_batch_size == 1:
        yield "data.gen_batch_size", None
    if config.verl_opd.get("chose_packing"):
        yield "actor_rollout_ref.model.use_remove_padding", "auto"
    if section.rollout.agent.agent_loop_manager_class == "verl_opd.integration.agent_worker.AgentManager":
        yield f"{_ROLLOUT}.agent.agent_loop_manager_class", AGENT_MANAGER
    if config.openenv.app:
        yield "openenv.url", None
    if config.reward.num_workers == 0:
        yield "reward.num_workers", 1 if is_on_cpu(config) else defaults.reward.num_workers
    if trainer.v1.separate_async.parameter_sync_step * section.actor.ppo_mini_batch_size == data.train_batch_size:
        yield "trainer.v1.separate_async.parameter_sync_step", 1
    if section.rollout.logprobs_mode == TEMPERED_LOG_PROBS:
        yield f"{_ROLLOUT}.logprobs_mode", "processed_logprobs"
    if section.rollout.checkpoint_engine.backend == FORMER_CPU_TRANSPORT:
        yield f"{_ROLLOUT}.checkpoint_engine.backend", "naive"
    if trial := config.verl_opd.get("trial"):
        yield "trainer.experiment_name", trainer.experiment_name.removesuffix(f"_{trial}")
        yield _FOLDER, trainer.default_local_dir.removesuffix(f"/{trial}")


def _restore_links(config: DictConfig, defaults: DictConfig) -> None:
    """A key that has the value which its default `${...}` would give it is taken to have followed that."""
    tree: Any = OmegaConf.to_container(defaults)
    teachers = tree["distillation"]["teacher_models"]
    teachers |= dict.fromkeys(config.distillation.teacher_models, teachers[DEFAULT_NAME])
    for key, link in settings_of(tree):
        group, _, name = key.rpartition(".")
        parent: Any = OmegaConf.select(config, group) if "${" in str(link) else None
        if not (OmegaConf.is_dict(parent) and name in parent) or OmegaConf.is_interpolation(parent, name):
            continue
        stored, parent[name] = parent[name], link
        try:
            linked = parent[name]
        except OmegaConfBaseException:
            linked = link
        if key == _FOLDER and str(stored).endswith(f"/{linked}"):  # a launch made it absolute
            parent[name] = as_literal(stored.removesuffix(linked)) + link
        elif linked != stored:
            parent[name] = stored
