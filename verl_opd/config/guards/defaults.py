"""Fills in the keys that a config lacks."""

import functools
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Findings, Refusal, Rewrite
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.config.wording import shown
from verl_opd.paths import CONFIGS


@functools.cache
def base_defaults() -> Any:
    merged = OmegaConf.merge(*(OmegaConf.load(CONFIGS / "opd_parts" / name) for name in ("keys.yaml", "base.yaml")))
    return {name: group for name, group in OmegaConf.to_container(merged).items() if name != "defaults"}  # type: ignore[union-attr]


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


def added_teachers_get_defaults(config: DictConfig, facts: Facts) -> Findings:
    """A teacher added with `+` holds only the keys that were typed."""
    teachers = config.distillation.teacher_models
    template, ours = teachers[DEFAULT_NAME], base_defaults()["distillation"]["teacher_models"][DEFAULT_NAME]
    for name in [name for name in teachers if name != DEFAULT_NAME]:
        key = f"distillation.teacher_models.{name}"
        if not OmegaConf.is_dict(teachers[name]):
            yield Refusal(f"{key} must be a group of keys. Set +{key}.model_path=... instead.")
            yield Rewrite(key, {}, None)
        given: Any = OmegaConf.to_container(teachers[name])
        inference: Any = OmegaConf.to_container(template.inference)
        complete = {"key": None, "model_path": None, "num_replicas": 1} | ours | given
        complete |= {"_target_": template["_target_"], "inference": inference | given.get("inference", {})}
        yield Rewrite(key, complete, None)
