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
from verl_opd.config.lookups import TRAINER_PREFIX, is_megatron, is_on_cpu
from verl_opd.config.stored import VerlsDefaults, as_asked
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.config.wording import as_literal, override
from verl_opd.export.choice import Choice
from verl_opd.export.privacy import Privacy
from verl_opd.paths import CONFIGS
from verl_opd.runs.folder import Launch
from verl_opd.runs.history import CONFIG_FILE
from verl_opd.runs.scores import select

# These say where the run took place, and not what it did.
_OF_THE_SITE = keys_under(
    r"verl_opd|hydra|ray_kwargs|global_profiler|transfer_queue\.enable|.*\._target_|.*\.optim\.total_training_steps",
    r"trainer\.(default_(local|hdfs)_dir|(rollout|validation)_data_dir|resume_(mode|from_path)|device|logger|quiet)",
    r"reward\.reward_model\.(nnodes|n_gpus_per_node)",
)
_TEACHER = re.compile(r"(?<=^distillation\.teacher_models\.)[^.]+")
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
    ran = _as_config(choice.config)
    is_shipped = (CONFIGS / "algorithm" / f"{ran.verl_opd.preset}.yaml").is_file()
    groups = [f"algorithm={ran.verl_opd.preset if is_shipped else 'opd'}"]
    groups += ["hardware=cpu"] * is_on_cpu(ran) + ["model_engine=megatron"] * is_megatron(ran)
    preset = _settings(defaults.composed(groups))
    values = dict(settings_of(choice.config))
    values[_MODE] = str(values.get(_MODE)).removeprefix(TRAINER_PREFIX)
    if launches and (stored := _latest_asked(choice)):  # that launch may have come after this checkpoint
        asked = _settings(as_asked(stored, defaults.verls))
        later = _changed(choice.config, launches[-1].config)
        asked = {key: value for key, value in asked.items() if key not in later or key in values}
        asked |= {key: values[key] for key in later if key in values}
    else:
        asked = _settings(as_asked(ran, defaults.verls))

    def word(key: str, value: Any) -> str:
        is_declared = _TEACHER.sub(DEFAULT_NAME, key) in preset
        return _word(key if key in preset else f"+{key}", privacy.setting(key, value, is_declared))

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


def _latest_asked(choice: Choice) -> DictConfig | None:
    with suppress(FileNotFoundError, yaml.YAMLError):
        stored = yaml.safe_load(choice.checkpoint.path.with_name(CONFIG_FILE).read_bytes())
        return DictConfig(stored) if select(stored, "verl_opd.preset") else None
    return None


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
    changes = changes_since(before, _as_config(now), base_defaults()) if differing else []
    return {each.key: each.before for each in changes if each.key in differing}


def _as_config(resolved: Any) -> DictConfig:
    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(literal, value))
        return as_literal(value) if isinstance(value, str) else value

    return DictConfig(literal(resolved))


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
