"""The keys that name files which shape a run, and whether two launches had the same files behind them."""

import glob
import os
import re
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from verl_opd.config.changes import settings_of
from verl_opd.config.code_files import code_files, names_code, names_function
from verl_opd.models.weights import BadFiles, weight_files
from verl_opd.runs.fingerprint import fingerprint

STUDENT, ADAPTER = "actor_rollout_ref.model.path", "actor_rollout_ref.model.lora_adapter_path"
DATA = "data.train_files"
_TEACHER = r"distillation\.teacher_models\.[^.]+"
_MODELS = re.compile(rf"{STUDENT}|{_TEACHER}\.model_path|reward\.reward_model\.model_path")
_ADAPTERS = re.compile(rf"{ADAPTER}|{_TEACHER}\.adapter_path")
_TABLES = re.compile(r"data\.(train|val)_files")
# Under `verl_opd.fingerprints`. The others go by their keys.
_STORED_AS = {STUDENT: "student", ADAPTER: "adapter", DATA: "data"}


def names_files(key: str) -> bool:
    return names_code(key) or any(kind.fullmatch(key) for kind in (_MODELS, _ADAPTERS, _TABLES))


def settings_naming_files(config: DictConfig) -> dict[str, Any]:
    unresolved: Any = OmegaConf.to_container(config)  # resolving all keys takes a tenth of a second
    return {key: OmegaConf.select(config, key) for key, _ in settings_of(unresolved) if names_files(key)}


def stored_name(key: str) -> str:
    return _STORED_AS.get(key) or key.replace(".", "/")


def fingerprints_of(settings: Mapping[str, Any]) -> dict[str, str | None]:
    """`settings` has dotted keys."""
    return {stored_name(key): _fingerprint(key, value) for key, value in settings.items() if value and names_files(key)}


def fingerprint_in(stored: Mapping[str, Any], key: str) -> str | None:
    """Where that launch stored none, the files that lie at its path now stand in."""
    return stored.get(f"verl_opd.fingerprints.{stored_name(key)}") or _fingerprint(key, stored.get(key))


def _fingerprint(key: str, value: Any) -> str | None:
    if not value:
        return None
    if _MODELS.fullmatch(key):
        try:
            return fingerprint(weight_files(str(value)))
        except (BadFiles, OSError, ValueError):
            return None
    if _ADAPTERS.fullmatch(key):
        return fingerprint(sorted(glob.glob(os.path.join(glob.escape(value), "adapter_*"))))
    if names_code(key):
        found = fingerprint(code_files(key, value))
        return f"{found}:{str(value).rpartition(':')[2]}" if found and names_function(key) else found
    names = [os.path.expanduser(str(name)) for name in (value if isinstance(value, list | ListConfig) else [value])]
    return fingerprint([file for name in names for file in sorted(glob.glob(name)) or [name]])
