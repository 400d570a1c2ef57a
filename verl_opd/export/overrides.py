"""The command that trains a checkpoint, from the configs that its run stored."""

import json
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import changes_since, keys_under, settings_of
from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.lookups import TRAINER_PREFIX, is_on_cpu
from verl_opd.config.stored import VerlsDefaults, as_asked
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.config.wording import as_literal, override
from verl_opd.export.choice import Choice
from verl_opd.export.privacy import Privacy
from verl_opd.paths import CONFIGS
from verl_opd.runs.folder import FORMAT_VERSION, Launch, check_format_version
from verl_opd.runs.history import CONFIG_FILE
from verl_opd.runs.scores import select

# These say where the run took place, and not what it did.
_OF_THE_SITE = keys_under(
    r"verl_opd|hydra|ray_kwargs|global_profiler|transfer_queue\.enable|.*\._target_|.*\.optim\.total_training_steps",
    r"trainer\.(default_(local|hdfs)_dir|(rollout|validation)_data_dir|resume_(mode|from_path)|device|logger|quiet)",
    r"reward\.reward_model\.(nnodes|n_gpus_per_node)",
)
_TEACHER = re.compile(r"(?<=^distillation\.teacher_models\.)[^.]+")
_SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MODE = "trainer.v1.trainer_mode"


@dataclass(frozen=True)
class Defaults:
    """What only verl and Hydra can tell."""

    composed: Callable[[list[str]], DictConfig]
    verls: VerlsDefaults


@dataclass(frozen=True)
class Command:
    overrides: list[str]  # each one word for a shell
    earlier: dict[int, list[str]]  # by the step up to which they held, the settings that a resume then changed


def command_of(choice: Choice, launches: list[Launch], defaults: Defaults, privacy: Privacy) -> Command:
    """What was asked for, wherever it differs from the preset. So a recipe is spelt out."""
    preset = _settings(defaults.composed(groups := _groups_of(choice.config)))
    values = dict(settings_of(choice.config))
    if launches and (stored := _latest_stored(choice)):  # that launch may have come after this checkpoint
        later = _changed(choice.config, launches[-1].config)
        asked = {key: value for key, value in _asked(stored, defaults).items() if key not in later}
        asked |= {key: values[key] for key in later if key in values}
    else:
        asked = _asked(_literal(choice.config), defaults)

    def word(key: str, value: Any) -> str:
        is_declared = _TEACHER.sub(DEFAULT_NAME, key) in preset
        value = privacy.setting(key, value.removeprefix(TRAINER_PREFIX) if key == _MODE else value, is_declared)
        return _word(key if key in preset else f"+{privacy.key(key)}", value)

    overrides = [
        word(key, values.get(key) if "${" in str(value) else value)
        for key, value in asked.items()
        if value != preset.get(key) and not _OF_THE_SITE.fullmatch(key)
    ]
    earlier = {
        step: [word(key, value) for key, value in changed.items()]
        for step, config in _stages_before(choice, launches)
        if (changed := _changed(config, choice.config))
    }
    return Command(groups + overrides, earlier)


def _groups_of(config: dict[str, Any]) -> list[str]:
    preset = select(config, "verl_opd.preset")
    groups = [f"algorithm={preset if (CONFIGS / 'algorithm' / f'{preset}.yaml').is_file() else 'opd'}"]
    groups += ["hardware=cpu"] * is_on_cpu(DictConfig({"ray_kwargs": _literal(config.get("ray_kwargs"))}))
    return groups + ["model_engine=megatron"] * (select(config, "actor_rollout_ref.actor.strategy") == "megatron")


def _latest_stored(choice: Choice) -> dict[str, Any] | None:
    file = choice.checkpoint.path.with_name(CONFIG_FILE)
    with suppress(FileNotFoundError, yaml.YAMLError):
        if select(stored := yaml.load(file.read_bytes(), _SAFE_LOADER), "verl_opd.preset"):
            check_format_version(stored["verl_opd"].get("version", FORMAT_VERSION), file)
            return dict(stored)
    return None


def _asked(stored: dict[str, Any], defaults: Defaults) -> dict[str, Any]:
    has_been_guarded = select(stored, "verl_opd.facts")
    return _settings(as_asked(DictConfig(stored), defaults.verls)) if has_been_guarded else dict(settings_of(stored))


def _stages_before(choice: Choice, launches: list[Launch]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The launches whose steps led to the checkpoint, each with its last such step. Equal ones count as one."""
    before = [launch for launch in launches if launch.step < choice.checkpoint.step]
    if not before:
        return
    end, later = before[-1].step, choice.config
    for launch in reversed(before[:-1]):
        if launch.step < end:
            if _changed(launch.config, later):
                yield end, launch.config
            end, later = launch.step, launch.config


def _changed(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """With their earlier values."""
    old, new = dict(settings_of(before)), dict(settings_of(now))
    differing = {key for key in old | new if old.get(key) != new.get(key) and not _OF_THE_SITE.fullmatch(key)}
    changes = changes_since(before, DictConfig(_literal(now)), base_defaults()) if differing else []
    return {each.key: each.before for each in changes if each.key in differing}


def _literal(resolved: Any) -> Any:
    if isinstance(resolved, dict):
        return {key: _literal(each) for key, each in resolved.items()}
    if isinstance(resolved, list):
        return list(map(_literal, resolved))
    return as_literal(resolved) if isinstance(resolved, str) else resolved


def _settings(config: DictConfig) -> dict[str, Any]:
    unresolved: Any = OmegaConf.to_container(config)
    return dict(settings_of(unresolved))


def _word(key: str, value: Any) -> str:
    return shlex.quote(f"{key}={_in_hydras_grammar(value)}") if isinstance(value, list) else override(key, value)


def _in_hydras_grammar(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_in_hydras_grammar, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_in_hydras_grammar(each)}' for key, each in value.items())}}}"
    return json.dumps(as_literal(value) if isinstance(value, str) else value, ensure_ascii=False)


def resumed_from(launches: list[Launch]) -> str | None:
    """The checkpoint of another run with which this one began."""
    return select(launches[0].config, "trainer.resume_from_path") if launches and launches[0].step else None
