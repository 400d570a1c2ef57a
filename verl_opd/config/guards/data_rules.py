"""Refuses data and rewards on which a run would fail, or learn nothing."""

import importlib.util

from omegaconf import DictConfig

from verl_opd.config.given import given_answers_of
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Caution, Findings, Refusal
from verl_opd.config.lookups import TEACHER_KL_METRIC, uses_openenv
from verl_opd.config.objective import objective_of
from verl_opd.config.teachers import teachers_of
from verl_opd.environments.health import Address, check_health, require_openenv
from verl_opd.errors import first_line
from verl_opd.teachers.prompts import SUCCESSFUL_SIBLING
from verl_opd.user_functions import load_function

_MATH_REWARD = "reward.custom_reward_function.path=pkg://verl_opd.rewards.math"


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
        if table is not None and data.filter_overlong_prompts and facts.student and facts.student.chat_template:
            kept = facts.inspector.count_short_enough(dataset, needed)
        if kept < needed:
            short = f", of which {kept} fit data.max_prompt_length={data.max_prompt_length}" if kept < count else ""
            wanted = f"one batch is data.train_batch_size={needed}" if is_train else "validation needs one"
            remedy = f"Set data.train_batch_size={kept}" if kept else "Add prompts"
            yield Refusal(
                f"{key} has {count} prompts{short}, but {wanted}. "
                f"{remedy}{', or raise data.max_prompt_length' if short else ''}."
            )
        elif is_train and (config.trainer.total_training_steps or 0) > count // needed * config.trainer.total_epochs:
            yield Caution(
                f"trainer.total_epochs={config.trainer.total_epochs} ends the run before trainer.total_training_steps. "
                "Raise trainer.total_epochs."
            )


def every_prompt_has_a_teacher(config: DictConfig, facts: Facts) -> Findings:
    teachers, column = teachers_of(config), config.distillation.teacher_key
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


def rewards_can_be_computed(config: DictConfig, facts: Facts) -> Findings:
    reward, agent = config.reward, config.actor_rollout_ref.rollout.agent
    if path := reward.custom_reward_function.path:
        try:
            facts.inspector.load_reward_function(config)
        except Exception as error:
            yield Refusal(
                f"reward.custom_reward_function.path={path} cannot be loaded: {first_line(error)}. Correct it, "
                "or its .name."
            )
        return
    scored_elsewhere = (
        reward.reward_model.enable or reward.reward_manager.source != "register" or agent.agent_loop_config_path
    )
    picks_by_reward = any(teacher.reading.prompt_fn == SUCCESSFUL_SIBLING for teacher in teachers_of(config))
    if scored_elsewhere or uses_openenv(config) or not (objective_of(config).task_rewards or picks_by_reward):
        return
    given = given_answers_of(config)
    is_never_sampled = given and given.replace_every_rollout
    for key, table in facts.tables.items():
        if is_never_sampled and (key == "data.train_files" or config.data.val_files == config.data.train_files):
            continue
        if not {"reward_model", "data_source"} <= set(table.column_names) or any(
            (row or {}).get("ground_truth") is None for row in table["reward_model"]
        ):
            yield Refusal(
                f"This run trains on rewards, but {key} has prompts without an answer or a data_source. Add them with "
                "`verl-opd prepare --answer`, set reward.custom_reward_function.path, or use algorithm=opd"
                + (f" without prompt_fn={SUCCESSFUL_SIBLING}." if picks_by_reward else ".")
            )
        elif unknown := [
            name for name in sorted(set(table["data_source"]), key=str) if not facts.inspector.has_builtin_reward(name)
        ]:
            yield Refusal(f"verl has no reward for data_source={unknown[0]} in {key}. For maths, set {_MATH_REWARD}.")


def best_metric_will_exist(config: DictConfig, facts: Facts) -> Findings:
    keep, table = config.trainer.keep_best, facts.tables.get("data.val_files")
    if (
        not (keep.count and keep.metric)
        or (keep.metric == TEACHER_KL_METRIC and config.distillation.enabled)
        or table is None
    ):
        return
    sources = sorted(set(map(str, table["data_source"]))) if "data_source" in table.column_names else ["unknown"]
    prefixes = [f"{section}/{source}/" for section in ("val-core", "val-aux") for source in sources]
    count = config.actor_rollout_ref.rollout.val_kwargs.n
    other_count = "/mean@" in keep.metric and not keep.metric.endswith(f"@{count}")
    if other_count or not keep.metric.startswith(tuple(prefixes)):
        yield Refusal(
            f"trainer.keep_best.metric={keep.metric} is not a validation metric of this run. Try "
            f"trainer.keep_best.metric={prefixes[0]}acc/mean@{count}"
            + (f" or {TEACHER_KL_METRIC}." if config.distillation.enabled else ".")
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
    rewards_can_be_computed,
    best_metric_will_exist,
    environment_is_usable,
)
