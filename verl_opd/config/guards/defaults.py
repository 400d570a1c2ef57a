"""Holds a config's keys against `configs/opd_parts/base.yaml`, and fills in those that it lacks."""

import functools
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Findings, Refusal, Rewrite, shown
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.errors import nearest
from verl_opd.paths import CONFIGS

_VERLS_TEACHER_KEYS = ("key", "model_path", "num_replicas", "inference")
_OBJECTIVE_GROUPS = {
    "algorithm": ("teacher_advantage", "token_advantage", "token_weight", "token_loss"),
    "distillation": ("off_policy",),
}


@functools.cache
def base_defaults() -> Any:
    return OmegaConf.to_container(OmegaConf.load(CONFIGS / "opd_parts" / "base.yaml"))


def missing_keys_get_defaults(config: DictConfig, facts: Facts) -> Findings:
    """A `config.yaml` that an earlier release stored has none of the later keys."""
    yield from _fill(config, base_defaults(), "")


def _fill(group: DictConfig, defaults: dict[str, Any], prefix: str) -> Findings:
    present = set(group.keys())
    for name, default in defaults.items():
        key = prefix + name
        if name not in present:
            yield Rewrite(key, default, None)
        elif isinstance(default, dict) and OmegaConf.is_dict(group[name]):
            yield from _fill(group[name], default, f"{key}.")
        elif isinstance(default, dict):
            example = f"{key}.{next(iter(default))}" if default else f"+{key}.NAME"
            yield Refusal(f"{key}={shown(group[name])} must be a group of keys. Set {example}=... instead.")
            yield Rewrite(key, default, None)


def objective_keys_are_known(config: DictConfig, facts: Facts) -> Findings:
    """Hydra takes any key that is typed with `+`, and nothing would read it."""
    for section, group in ((section, group) for section, groups in _OBJECTIVE_GROUPS.items() for group in groups):
        key, known = f"{section}.{group}", base_defaults()[section][group]
        for unknown in [name for name in config[section][group] if name not in known]:
            as_option = f", and an option is +{key}.options.{unknown}" if "options" in known else ""
            yield Refusal(f"{key}.{unknown} is not a key. Those of {key} are {', '.join(known)}{as_option}.")


def added_teachers_get_defaults(config: DictConfig, facts: Facts) -> Findings:
    """A teacher added with `+` holds only the keys that were typed."""
    teachers = config.distillation.teacher_models
    template, ours = teachers[DEFAULT_NAME], base_defaults()["distillation"]["teacher_models"][DEFAULT_NAME]
    known = [*_VERLS_TEACHER_KEYS, *ours]
    for name in [name for name in teachers if name != DEFAULT_NAME]:
        key = f"distillation.teacher_models.{name}"
        if not OmegaConf.is_dict(teachers[name]):
            yield Refusal(f"{key} must be a group of keys. Set +{key}.model_path=... instead.")
            yield Rewrite(key, {}, None)
        given: Any = OmegaConf.to_container(teachers[name])
        for unknown in sorted(set(given) - set(known)):
            yield Refusal(
                f"{key}.{unknown} is not a teacher's key. Did you mean {key}.{nearest(unknown, known) or 'model_path'}?"
            )
        inference: Any = OmegaConf.to_container(template.inference)
        complete = dict.fromkeys(known) | ours | {"num_replicas": 1} | given
        complete |= {"_target_": template["_target_"], "inference": inference | given.get("inference", {})}
        yield Rewrite(key, complete, None)
