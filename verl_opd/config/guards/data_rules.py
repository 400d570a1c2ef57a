"""Refuses data and environments on which a run would fail, or learn nothing."""

import importlib.util

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Caution, Findings, Note, Refusal
from verl_opd.config.lookups import uses_openenv, validates
from verl_opd.environments.health import Address, check_health, require_openenv
from verl_opd.errors import first_line
from verl_opd.user_functions import load_function


def prompts_are_chats_and_enough(config: DictConfig, facts: Facts) -> Findings:
    data = config.data
    for key, dataset in facts.datasets.items():
        table = facts.tables.get(key)
        if (
            table is not None
            and len(table)
            and not data.custom_cls.path
            and not isinstance(table[0].get(data.prompt_key), list)
        ):
            yield Refusal(
                f"{key} has no column data.prompt_key={data.prompt_key} of chat messages; it has "
                f"{', '.join(table.column_names)}. Convert it with `verl-opd prepare`, or set data.prompt_key."
            )
            continue
        is_train, count = key == "data.train_files", len(dataset)
        needed, kept = data.train_batch_size if is_train else 1, count
        is_counted = not is_train and validates(config)
        if table is not None and data.filter_overlong_prompts and facts.student and facts.student.chat_template:
            kept = facts.inspector.count_short_enough(dataset, count if is_counted else needed)
        if kept < needed:
            short = f", of which {kept} fit data.max_prompt_length={data.max_prompt_length}" if kept < count else ""
            wanted = f"one batch is data.train_batch_size={needed}" if is_train else "validation needs one"
            remedy = f"Set data.train_batch_size={kept}" if kept else "Add prompts"
            yield Refusal(
                f"{key} has {count} prompts{short}, but {wanted}. "
                f"{remedy}{', or raise data.max_prompt_length' if short else ''}."
            )
        elif is_counted and kept < count:
            yield Note("validates", f"on {kept:,} of the {count:,} prompts of {key}")
            yield Caution(
                f"{count - kept:,} of the {count:,} prompts of {key} are longer than data.max_prompt_length="
                f"{data.max_prompt_length}, so scores are over the other {kept:,}. Raise it to score them all."
            )
        elif is_train and (config.trainer.total_training_steps or 0) > count // needed * config.trainer.total_epochs:
            yield Caution(
                f"trainer.total_epochs={config.trainer.total_epochs} ends the run before trainer.total_training_steps. "
                "Raise trainer.total_epochs."
            )


def every_prompt_has_a_teacher(config: DictConfig, facts: Facts) -> Findings:
    teachers, column = facts.teachers, config.distillation.teacher_key
    for key, table in facts.tables.items():
        routes = [teachers[0].key] * len(table) if len(teachers) == 1 else []
        if len(teachers) > 1:
            if column not in table.column_names:
                yield Refusal(
                    f"{key} has no column distillation.teacher_key={column}. "
                    f"Set it to one of {', '.join(table.column_names)}."
                )
                continue
            routes = [str(value) for value in table[column]]
            if untaught := sorted(set(routes) - {teacher.key for teacher in teachers}):
                yield Refusal(
                    f"{key} has prompts with {column}={', '.join(untaught[:5])}, and no teacher has that key. "
                    f"Add one with +distillation.teacher_models.NAME.key={untaught[0]} and its model_path."
                )
        for teacher in teachers:
            if not (own := teacher.reading.prompt_key):
                continue
            rows = zip(routes, table[own] if own in table.column_names else [None] * len(table), strict=True)
            if lacking := sum(
                route == teacher.key and not (prompt and isinstance(prompt, str | list)) for route, prompt in rows
            ):
                yield Refusal(
                    f"{teacher.setting('prompt_key')}={own}, but {lacking} rows of {key} have no text or chat in that "
                    f"column. Fill it in (`verl-opd prepare --keep {own}`), or set the key to null."
                )


def environment_is_usable(config: DictConfig, facts: Facts) -> Findings:
    env = config.openenv
    if not uses_openenv(config):
        return
    if env.url and env.app:
        yield Refusal("openenv.url and openenv.app both name an environment. Set one of them to null.")
    for key in ("action_fn", "observation_fn"):
        try:
            if env[key]:
                load_function(env[key])
        except Exception as error:
            yield Refusal(
                f"openenv.{key}={env[key]} cannot be loaded ({first_line(error)}). "
                "Set it to module:function or file.py:function."
            )
    if env.app and not _module_exists(str(env.app).partition(":")[0]):
        yield Refusal(f"openenv.app={env.app} cannot be found. Set it to module:attribute, on the Python path.")
    try:
        if env.app:
            require_openenv()
        if env.url and facts.launching:
            check_health(Address.of(env.url, env.headers_from_env), min(env.timeout, 10))
        elif facts.launching:
            Address("", env.headers_from_env).headers()
    except Exception as error:
        yield Refusal(f"openenv.{'url' if env.url else 'app'}: {error}")


def _module_exists(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


RULES = (
    prompts_are_chats_and_enough,
    every_prompt_has_a_teacher,
    environment_is_usable,
)
