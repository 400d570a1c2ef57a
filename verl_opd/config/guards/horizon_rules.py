"""A horizon must be whole and within the response length, and nothing in the run may need whole answers."""

from collections import defaultdict
from functools import partial

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ROLLOUT, Findings, Note, Refusal
from verl_opd.config.horizon import KEYS, HorizonSpec, horizon_of
from verl_opd.config.lookups import SINGLE_TURN, filters_groups, has_colocated_reward_model
from verl_opd.errors import UserError
from verl_opd.objectives.needs import Input

_MADE_UP_METRICS = (0.1, 0.5)
_WITHOUT = f"or set {KEYS}.start=null and remove the horizon's other keys"


def horizon_is_whole(config: DictConfig, facts: Facts) -> Findings:
    keys, whole = config.distillation.horizon, config.actor_rollout_ref.rollout.response_length
    if not (horizon := horizon_of(config)):
        if others := [name for name, value in keys.items() if value]:
            yield Refusal(f"{KEYS}.{others[0]} needs {KEYS}.start, the tokens of the first step's answers. Set it.")
        return
    if beyond := [name for name in ("start", "end") if (keys[name] or 0) > whole]:
        key = f"{KEYS}.{beyond[0]}"
        yield Refusal(f"{key}={keys[beyond[0]]} is beyond data.max_response_length={whole}. Set {key}={whole} or less.")
    elif bool(horizon.steps) == bool(horizon.fn):
        yield Refusal(f"A horizon follows either a line or a function. Set one of {KEYS}.steps and {KEYS}.fn.")
    elif horizon.fn:
        yield from _function_works(horizon)
    elif horizon.options:
        yield Refusal(f"{KEYS}.options is set, but only {KEYS}.fn takes any. Remove them.")
    else:
        course = f"{horizon.start:,} tokens in step 1, and {horizon.end:,} from step {horizon.steps:,} on"
        yield Note("horizon", f"{course}; validation has all {whole:,}")


def _function_works(horizon: HorizonSpec) -> Findings:
    if horizon.start > horizon.end:
        yield Refusal(f"{KEYS}.start={horizon.start} is above {KEYS}.end={horizon.end}, the most that a function gets.")
        return
    try:
        for value in _MADE_UP_METRICS:
            horizon.by_function(2, horizon.start, defaultdict(partial(float, value)))
    except UserError as error:
        yield Refusal(str(error))
        return
    yield Note("horizon", f"{horizon.start:,} tokens in step 1, and then by {horizon.fn}, up to {horizon.end:,}")


def answers_may_be_cut(config: DictConfig, facts: Facts) -> Findings:
    if not horizon_of(config):
        return
    cuts = f"{KEYS} cuts answers short"
    if facts.objective.task_rewards:
        yield Refusal(f"{cuts}, and this run trains on rewards, which need whole ones. Use algorithm=opd, {_WITHOUT}.")
    elif need := facts.objective.need_of(Input.SCORED_ANSWERS):
        yield Refusal(f"{cuts}, and {need.by} needs the rewards of whole ones. Set {need.instead}, {_WITHOUT}.")
    elif filters_groups(config):
        key = "algorithm.filter_groups.enable"
        yield Refusal(f"{cuts}, and {key}=true goes by the rewards of whole ones. Set {key}=false, {_WITHOUT}.")
    if has_colocated_reward_model(config):
        key = "reward.reward_model.enable_resource_pool"
        yield Refusal(f"{cuts}, and a reward model on the student's GPUs would grade them. Set {key}=true, {_WITHOUT}.")
    if loop := _loop_of_several_turns(config, facts):
        yield Refusal(f"{KEYS} limits one turn, but the run has {loop}. Use only {SINGLE_TURN}, {_WITHOUT}.")


def _loop_of_several_turns(config: DictConfig, facts: Facts) -> str | None:
    default, table = config.actor_rollout_ref.rollout.agent.default_agent_loop, facts.tables.get("data.train_files")
    if table is not None and "agent_name" in table.column_names:
        loops = (name or default for name in table.unique("agent_name"))
        return next((f"rows with the agent loop {name}" for name in loops if name != SINGLE_TURN), None)
    return None if default == SINGLE_TURN else f"{ROLLOUT}.agent.default_agent_loop={default}"


RULES = (horizon_is_whole, answers_may_be_cut)
