"""Reads what a config names: the user's libraries, the models' files and the data."""

import os
from dataclasses import asdict, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, Findings, Refusal, Rewrite
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.seeds import validation_data
from verl_opd.config.teachers import describe_teachers, entries_in_use, placement_of, setting_of
from verl_opd.config.wording import override
from verl_opd.errors import first_line
from verl_opd.models.adapters import CONFIG_FILE

_STUDENT_FILE_KEYS = (
    "path",
    "hf_config_path",
    "tokenizer_path",
    "trust_remote_code",
    "external_lib",
    "override_config",
)


def read_registries(config: DictConfig, facts: Facts) -> Findings:
    libraries = config.actor_rollout_ref.model.external_lib
    try:
        facts.registries = facts.inspector.load_registries(libraries)
    except Exception as error:
        yield Refusal(
            f"{MODEL}.external_lib={libraries} cannot be imported ({type(error).__name__}: {first_line(error)}). "
            "Set it to the name of a module on every node's Python path."
        )
        yield Rewrite(f"{MODEL}.external_lib", None, None)
        facts.registries = facts.inspector.load_registries(None)


def read_models(config: DictConfig, facts: Facts) -> Findings:
    model: Any = OmegaConf.to_container(config.actor_rollout_ref.model, resolve=True)
    facts.student = yield from _read_model(f"{MODEL}.path", {key: model[key] for key in _STUDENT_FILE_KEYS}, facts)
    by_path: dict[str, ModelFiles] = {}
    for name, entry in entries_in_use(config).items():
        placement, files = placement_of(entry, config.distillation.nnodes), facts.student
        if not placement.is_student:
            source = {"path": entry.model_path, "trust_remote_code": model["trust_remote_code"]}
            files = by_path.get(entry.model_path) or (
                yield from _read_model(setting_of(name, "model_path"), source, facts, not placement.is_external)
            )
            if files:
                by_path[entry.model_path], files = files, replace(files)  # each teacher learns for itself
        if files:
            facts.teacher_files[name] = files


def _read_model(key: str, source: dict[str, Any], facts: Facts, needs_weights: bool = True) -> Any:
    path, remedy = source["path"], f"Set {key} to a model's folder or its name on the Hugging Face hub."
    if not path:
        yield Refusal(
            f"{key} is not set. {remedy}" + ("" if needs_weights else " Only its tokenizer and config are read.")
        )
        return None
    if str(path).startswith(("/", ".", "~")) and not os.path.isdir(path):
        yield Refusal(f"{key}={path} is not a folder. {remedy}")
        return None
    if os.path.exists(os.path.join(path, CONFIG_FILE)) and not os.path.exists(os.path.join(path, "config.json")):
        adapter_key = (
            f"{MODEL}.lora_adapter_path" if key.startswith(MODEL) else key.replace("model_path", "adapter_path")
        )
        yield Refusal(f"{key}={path} is an adapter. Set {key} to its base model, and {override(adapter_key, path)}.")
        return None
    try:
        return facts.inspector.read_model(source)
    except Exception as error:
        yield Refusal(f"{key}={path} cannot be read ({first_line(error)}). {remedy}")
        return None


def read_data(config: DictConfig, facts: Facts) -> Findings:
    for key in ("data.train_files", "data.val_files"):
        files = OmegaConf.select(config, key)
        remedy = f"Set {key} to a file that `verl-opd prepare` has written."
        if not files:
            if key == "data.train_files":
                yield Refusal(f"{key} is not set. {remedy}")
            continue
        paths = [str(path) for path in (files if OmegaConf.is_list(files) else [files])]
        missing = [
            path for path in paths if not (_is_remote_or_pattern(path) or os.path.exists(os.path.expanduser(path)))
        ]
        if missing and not config.data.custom_cls.path:
            yield Refusal(f"{key} names {', '.join(missing)}, which does not exist. {remedy}")
        elif facts.student:
            data = config.data if "train" in key else validation_data(config)
            try:
                facts.datasets[key] = facts.inspector.read_prompts(files, data, facts.student, "train" in key)
            except Exception as error:
                yield Refusal(f"{key}={files} cannot be read ({first_line(error)}). {remedy}")


def _is_remote_or_pattern(path: str) -> bool:
    return "://" in path or any(character in path for character in "*?[")


def teachers_are_described(config: DictConfig, facts: Facts) -> Findings:
    facts.teachers = describe_teachers(
        config, {name: asdict(files.summary) for name, files in facts.teacher_files.items()}
    )
    yield from ()
