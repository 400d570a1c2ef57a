"""What makes a run the experiment that it is: its settings, without its seeds, names and housekeeping."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from verl_opd.config.changes import is_a_setting, keys_under, settings_of
from verl_opd.config.fingerprints import names_files, stored_name
from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.experiment_rules import is_of_the_launch
from verl_opd.config.objective import tail_trained_with
from verl_opd.config.seeds import SEED_KEYS
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.runs.folder import Launch
from verl_opd.runs.history import CONFIG_FILE
from verl_opd.runs.scores import select
from verl_opd.secrecy import hide_secrets

PRESET, START = "verl_opd.preset", "trainer.resume_from_path"
_TAIL = "distillation.distillation_loss.tail"
_TEACHERS = "distillation.teacher_models"
_HOUSEKEEPING = keys_under(
    r"trainer\.(project_name|experiment_name|logger|log_val_generations|quiet|wandb_proxy|gpu_memory_gb|\w+_dir)",
    r"trainer\.(save_freq|keep_best|max_\w+_ckpt_to_keep|del_local_ckpt_after_load|max_outage_seconds)",
    r"global_profiler|.*\.(profiler|checkpoint|trace|prometheus|api_key_env|\w*dump_dir)",
    r"ray_kwargs\.(?!ray_init\.runtime_env\.env_vars\.).*|.*\.env_vars\.(WANDB_\w+|TRANSFER_QUEUE_ENABLE)",
)
_TEACHERS_URL = re.compile(rf"{_TEACHERS}\.[^.]+\.url")
_MODEL = re.compile(r".*(model\.path|model_path)")


@dataclass(frozen=True)
class Value:
    value: Any
    fingerprint: str | None = None  # of the files that it names
    from_step: int | None = None  # if a resume brought it in

    def identity(self, key: str, known: Mapping[str, str]) -> str:
        """Files are the same wherever they lie. `known` has fingerprints by path, for a launch that stored none."""
        plain = json.dumps(_whole(self.value), sort_keys=True)
        if not (fingerprint := self.fingerprint or known.get(str(self.value))):
            return f"{plain} {self.from_step}"
        # A model's fingerprint is of its weights alone, and another folder may have another template.
        name = os.path.basename(str(self.value).rstrip("/")) if _MODEL.fullmatch(key) else ""
        return f"{fingerprint} {name} {self.from_step}"


@dataclass(frozen=True)
class Settings:
    ran: dict[str, tuple[Value, ...]]  # by key, each value that it has had
    asked: dict[str, Any] | None  # as the user composed them, with their `${...}`; None if that was not stored
    typed: set[str]
    seeds: tuple[str, ...]  # equal for two runs that drew the same
    has_served_teacher: bool

    def has_typed(self, key: str) -> bool:
        return any(key == each or key.startswith(f"{each}.") for each in self.typed)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def settings_of_run(launches: Sequence[Launch], folder: Path) -> Settings:
    """`launches` are those that trained it."""
    ran: dict[str, tuple[Value, ...]] = {}
    for launch in launches:
        values = dict(_values_of(launch.config))
        for key in values | ran:
            value, before = values.get(key, Value(None)), ran.get(key, (Value(None),))
            known = {str(each.value): each.fingerprint for each in (before[-1], value) if each.fingerprint}
            if launch is launches[0] or is_of_the_launch(key):  # such as more steps, or other devices
                ran[key] = (value,)
            elif value.identity(key, known) != replace(before[-1], from_step=None).identity(key, known):
                ran[key] = (*before, replace(value, from_step=launch.step + 1))
    typed = {key for launch in launches for key in select(launch.config, "verl_opd.typed") or ()}
    if launches[0].step:  # it began at another run's checkpoint
        ran[START] = (Value(select(launches[0].config, START) or f"step {launches[0].step}"),)
    seeds = dict.fromkeys(str([select(each.config, key) for key in ("trainer.seed", *SEED_KEYS)]) for each in launches)
    is_served = any(values[-1].value for key, values in ran.items() if _TEACHERS_URL.fullmatch(key))
    return Settings(ran, _asked(folder), typed, tuple(seeds), is_served)


def _with_defaults(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Today's defaults stand in for the keys that an earlier release did not have."""
    of_a_teacher = base_defaults()["distillation"]["teacher_models"][DEFAULT_NAME]
    defaults = dict(settings_of(base_defaults()))
    defaults |= settings_of(dict.fromkeys(select(tree, _TEACHERS) or (), of_a_teacher), f"{_TEACHERS}.")
    return defaults | dict(settings_of(hide_secrets(tree)))


def _values_of(config: dict[str, Any]) -> Iterator[tuple[str, Value]]:
    flat = _with_defaults(config)
    flat[_TAIL] = tail_trained_with(config)  # what `auto` came to
    if flat.get("openenv.app"):  # which is served at another port each time
        flat["openenv.url"] = None
    for key, value in flat.items():
        if key in ("trainer.seed", *SEED_KEYS) or _HOUSEKEEPING.fullmatch(key) or not is_a_setting(key):
            continue
        if _TEACHERS_URL.fullmatch(key) and value:  # `model_path` says what it serves, and each job has its own node
            value = "a server"
        fingerprint = flat.get(f"verl_opd.fingerprints.{stored_name(key)}") if names_files(key) else None
        yield key, Value(value, fingerprint)


def _asked(folder: Path) -> dict[str, Any] | None:
    """It only names the arms, so a run without it still compares. Earlier releases stored the config as it ran."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        tree = yaml.load((folder / CONFIG_FILE).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        if select(tree, PRESET) and not select(tree, "verl_opd.facts"):
            return _with_defaults(tree)
    return None
