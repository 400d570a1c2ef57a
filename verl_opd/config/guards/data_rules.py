"""Refuses data and environments on which a run would fail, or learn nothing."""

import importlib.util
import shlex

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Findings, Refusal
from verl_opd.config.lookups import uses_openenv
from verl_opd.config.wording import override
from verl_opd.environments.health import Address, check_health, require_openenv
from verl_opd.errors import first_line
from verl_opd.user_functions import load_function

# verl passes a row's columns as arguments beside the first of these, and writes them over the others.
TAKEN_NAMES = (
    *("sampling_params", "trajectory", "trace", "session_id", "output", "validate"),
    *("prompts", "responses", "response_mask", "rollout_log_probs", "rm_scores", "routed_experts", "extra_fields"),
)


def columns_have_free_names(config: DictConfig, facts: Facts) -> Findings:
    holders = {column: key for key, table in reversed(facts.tables.items()) for column in table.column_names}
    for column, key in holders.items():
        if column in TAKEN_NAMES or column.startswith("opd_"):
            is_answers = column == config.distillation.off_policy.response_key
            yield Refusal(
                f"{key} has a column {column}, and verl would take that for a field of its own. Rename it"
                + (", and set distillation.off_policy.response_key to its new name." if is_answers else ".")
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
                    f"Add one with {override('+distillation.teacher_models.NAME.key', untaught[0])} and its model_path."
                )
        for teacher in teachers:
            if not (prompt_key := teacher.prompt_spec.prompt_key):
                continue
            rows = zip(
                routes, table[prompt_key] if prompt_key in table.column_names else [None] * len(table), strict=True
            )
            if lacking := sum(
                route == teacher.key and not (prompt and isinstance(prompt, str | list)) for route, prompt in rows
            ):
                yield Refusal(
                    f"{teacher.setting('prompt_key')}={prompt_key}, but {lacking} rows of {key} have no text or "
                    f"chat in that column. Fill it in (`verl-opd prepare --keep {shlex.quote(prompt_key)}`), "
                    "or set the key to null."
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
    columns_have_free_names,
    every_prompt_has_a_teacher,
    environment_is_usable,
)
