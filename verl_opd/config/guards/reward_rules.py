"""Refuses rewards that cannot be computed, and says which validation prompts get no score."""

import re
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.given import given_answers_of
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Findings, Note, Refusal
from verl_opd.config.lookups import TEACHER_KL_METRIC, uses_openenv, validates
from verl_opd.config.wording import override
from verl_opd.errors import first_line
from verl_opd.objectives.needs import Input

_MATH_REWARD = "reward.custom_reward_function.path=pkg://verl_opd.rewards.math"
_HIGHER_IS_BETTER = re.compile(r"val-\w+/.+/(acc|reward|score)/((mean|pass)@\d+|\w+@\d+/mean)")
HOW_TO_SCORE = (
    f"Give the prompts answers with `verl-opd prepare --answer`, and name a reward function; for maths, {_MATH_REWARD}."
)


def is_scored_elsewhere(config: DictConfig) -> bool:
    reward, agent = config.reward, config.actor_rollout_ref.rollout.agent
    has_custom_code = reward.reward_manager.source != "register" or agent.agent_loop_config_path
    return bool(reward.reward_model.enable or has_custom_code or uses_openenv(config))


def sources_of_validation(config: DictConfig, facts: Facts) -> dict[str, bool] | None:
    """Whether each data source gets a score. None if its rows cannot be seen."""
    if (table := facts.tables.get("data.val_files")) is None:
        return None
    sources = table["data_source"] if "data_source" in table.column_names else ["unknown"] * len(table)
    answers: Any = table["reward_model"] if "reward_model" in table.column_names else [None] * len(table)
    answered = {name for name, row in zip(sources, answers, strict=True) if (row or {}).get("ground_truth") is not None}
    scores_all = bool(config.reward.custom_reward_function.path) or is_scored_elsewhere(config)
    return {
        str(name): scores_all or (name in answered and facts.inspector.has_builtin_reward(name))
        for name in sorted(set(sources), key=str)
    }


def unscored_validation_is_named(config: DictConfig, facts: Facts) -> Findings:
    sources = validates(config) and sources_of_validation(config, facts)
    if unscored := [name for name, is_scored in (sources or {}).items() if not is_scored]:
        names = ", ".join(unscored[:5])
        yield Note("no score", f"nothing scores the validation of data_source={names}. {HOW_TO_SCORE}")


def rewards_can_be_computed(config: DictConfig, facts: Facts) -> Findings:
    if path := config.reward.custom_reward_function.path:
        try:
            loaded = facts.inspector.load_reward_function(config)
        except Exception as error:
            yield Refusal(
                f"reward.custom_reward_function.path={path} cannot be loaded: {first_line(error)}. Correct it, "
                "or its .name."
            )
        else:
            if problem := facts.inspector.reward_call_problem(config, loaded):
                yield Refusal(f"reward.custom_reward_function.path={path} cannot be called: {problem}")
        return
    readers = [f"prompt_fn={each.prompt_spec.prompt_fn}" for each in filter(facts.prompt_reads_rewards, facts.teachers)]
    readers += [need.by for need in facts.objective.needs if need.input is Input.SCORED_ANSWERS]
    if is_scored_elsewhere(config) or not (facts.objective.task_rewards or readers):
        return
    given = given_answers_of(config, facts.objective)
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
                + (f" without {readers[0]}." if readers else ".")
            )
        elif unknown := [
            name for name in sorted(set(table["data_source"]), key=str) if not facts.inspector.has_builtin_reward(name)
        ]:
            yield Refusal(f"verl has no reward for data_source={unknown[0]} in {key}. For maths, set {_MATH_REWARD}.")


def best_metric_will_exist(config: DictConfig, facts: Facts) -> Findings:
    keep = config.trainer.keep_best
    if not (keep.count and keep.metric) or (keep.metric == TEACHER_KL_METRIC and config.distillation.enabled):
        return
    if not (found := sources_of_validation(config, facts)):
        return
    if not (sources := [name for name, is_scored in found.items() if is_scored]):
        instead = f" Or set trainer.keep_best.metric={TEACHER_KL_METRIC}." if config.distillation.enabled else ""
        yield Refusal(f"trainer.keep_best.metric={keep.metric}, but validation gives no score. {HOW_TO_SCORE}{instead}")
        return
    prefixes = [f"{section}/{source}/" for section in ("val-core", "val-aux") for source in sources]
    count = config.actor_rollout_ref.rollout.val_kwargs.n
    other_count = "/mean@" in keep.metric and not keep.metric.endswith(f"@{count}")
    if other_count or not keep.metric.startswith(tuple(prefixes)):
        yield Refusal(
            f"trainer.keep_best.metric={keep.metric} is not a validation metric of this run. Try "
            + override("trainer.keep_best.metric", f"{prefixes[0]}acc/mean@{count}")
            + (f" or {TEACHER_KL_METRIC}." if config.distillation.enabled else ".")
        )


def best_has_a_direction(config: DictConfig, facts: Facts) -> Findings:
    keep = config.trainer.keep_best
    is_known = keep.metric in (None, TEACHER_KL_METRIC) or _HIGHER_IS_BETTER.fullmatch(keep.metric)
    if keep.mode == "auto" and not is_known and keep.metric.startswith("val-"):
        yield Refusal(
            f"Nothing says whether more of trainer.keep_best.metric={keep.metric} is better, and checkpoints are "
            "deleted by it. Set trainer.keep_best.mode=max or trainer.keep_best.mode=min."
        )


RULES = (best_has_a_direction, rewards_can_be_computed, unscored_validation_is_named, best_metric_will_exist)
