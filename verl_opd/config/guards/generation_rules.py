"""Refuses what `verl-opd generate` cannot do."""

from omegaconf import DictConfig

from verl_opd.config.guards.data_rules import TAKEN_NAMES
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, ROLLOUT, Findings, Refusal, Rewrite
from verl_opd.config.lookups import SINGLE_TURN, uses_openenv
from verl_opd.config.teachers import entries_in_use, is_filled_in
from verl_opd.errors import first_line


def named_teachers_are_on(config: DictConfig, facts: Facts) -> Findings:
    """A run that only imitates their answers need not load them. Without a student, the teacher stands in for it."""
    if any(map(is_filled_in, config.distillation.teacher_models.values())):
        yield Rewrite("distillation.enabled", True, None)
    if not (entries := entries_in_use(config)):
        yield Refusal("No teacher is named. Set distillation.teacher_models.teacher_model.model_path.")
    elif not config.actor_rollout_ref.model.path:
        yield Rewrite(f"{MODEL}.path", next(iter(entries.values())).model_path, None)


def teachers_can_write(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        is_adapted_student = teacher.ema is not None and config.actor_rollout_ref.model.lora_adapter_path
        if teacher.adapter_path or is_adapted_student:
            yield Refusal(
                f"The teacher {teacher.name} has an adapter, which verl's engines load only from a trainer. Serve it "
                f"with vLLM and set {teacher.setting('url')}, or merge it into {teacher.setting('model_path')}."
            )
        try:
            if teacher.prompt_spec.prompt_fn:
                teacher.prompt_spec.load_prompt_fn()
        except Exception as error:
            yield Refusal(f"{teacher.setting('prompt_fn')} cannot be loaded ({first_line(error)}). Correct it.")


def answers_are_one_turn(config: DictConfig, facts: Facts) -> Findings:
    rollout, data = config.actor_rollout_ref.rollout, config.data
    if uses_openenv(config) or rollout.multi_turn.enable or rollout.agent.default_agent_loop != SINGLE_TURN:
        yield Refusal(
            "`generate` writes one turn, with no tool or environment. Leave out the overrides of openenv, "
            f"{ROLLOUT}.multi_turn and {ROLLOUT}.agent."
        )
    if not data.train_files:
        yield Refusal("data.train_files is not set. Set it to a file that `verl-opd prepare` has written.")
    if (column := config.distillation.off_policy.response_key) in TAKEN_NAMES:
        key = "distillation.off_policy.response_key"
        yield Refusal(f"{key}={column} is a field of verl's own, so no run could train on it. Set {key}=response.")
    if data.custom_cls.path:
        yield Refusal("`generate` reads the files as they are, and not through data.custom_cls. Set its path to null.")


def reward_can_be_loaded(config: DictConfig, facts: Facts) -> Findings:
    try:
        facts.inspector.load_reward_function(config)
    except Exception as error:
        path = config.reward.custom_reward_function.path
        yield Refusal(f"reward.custom_reward_function.path={path} cannot be loaded: {first_line(error)}. Correct it.")


RULES = (teachers_can_write, answers_are_one_turn, reward_can_be_loaded)
