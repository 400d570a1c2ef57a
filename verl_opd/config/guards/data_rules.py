"""Refuses data and environments on which a run would fail, or learn nothing."""

import importlib.util

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Findings, Refusal
from verl_opd.config.lookups import uses_openenv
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
    environment_is_usable,
)
