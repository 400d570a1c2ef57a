"""Refuses objectives whose gradient is not what their name promises."""

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, ROLLOUT, Caution, Findings, Refusal
from verl_opd.config.objective import SIGNED_ESTIMATORS, Objective, TeacherTerm, teacher_term_of
from verl_opd.config.passes import reasons_of_other_features, reasons_ratio_is_not_one
from verl_opd.config.wording import shown
from verl_opd.objectives.needs import Input
from verl_opd.objectives.slots import NamedFunction


def teacher_and_loss_agree(config: DictConfig, facts: Facts) -> Findings:
    objective, estimator = facts.objective, config.algorithm.adv_estimator
    loss = config.distillation.distillation_loss
    if not config.distillation.enabled:
        if estimator in ("opd", "opd_grpo"):
            yield Refusal(
                f"algorithm.adv_estimator={estimator} needs a teacher, but distillation.enabled=false. "
                "Set distillation.enabled=true, or use algorithm=dr_grpo."
            )
        elif any(teacher.model_path for teacher in config.distillation.teacher_models.values()):
            yield Caution("A teacher is named, but distillation.enabled=false, so it is not used. Set that to true.")
        return
    if not _learns_from_the_teacher(objective):
        yield Refusal(
            f"The teacher would be run and never learnt from: {LOSS}.loss_mode is null or has the coefficient 0, "
            f"algorithm.teacher_advantage is off or 0, and no function puts it into a loss. Set {LOSS}.loss_mode="
            "reverse_kl or algorithm.teacher_advantage.enabled=true, or use algorithm=dr_grpo."
        )
    if estimator == "opd_grpo" and loss.use_task_rewards is False:
        yield Refusal(
            f"algorithm.adv_estimator=opd_grpo trains on rewards, but {LOSS}.use_task_rewards=false. "
            f"Set {LOSS}.use_task_rewards=true, or use algorithm=opd_pg."
        )
    enabled = config.algorithm.teacher_advantage.enabled
    is_set = enabled or (enabled is None and teacher_term_of(config) != TeacherTerm.model_construct())
    if is_set and not objective.teacher_term:
        remedy = "Set algorithm.teacher_advantage.enabled=true"
        if objective.token_advantage:
            remedy = f"{objective.token_advantage} takes its place: have it read the field advantage"
        yield Refusal(
            f"algorithm.teacher_advantage is set, but this run has no teacher term. "
            f"{remedy}, or remove those overrides."
        )


def _learns_from_the_teacher(objective: Objective) -> bool:
    term = objective.teacher_term
    has_term = bool(term and (term.coef or term.final_coef))

    def reads_teacher(function: NamedFunction | None) -> bool:
        return function is not None and any(need.input is Input.TEACHER_SCORES for need in function.needs)

    has_token_loss = bool(objective.token_loss and objective.token_loss_coef)
    return (
        bool(objective.loss_mode and objective.loss_coef)
        or has_term
        or reads_teacher(objective.token_advantage)
        or (has_token_loss and reads_teacher(objective.token_loss))
        or (reads_teacher(objective.token_weight) and (has_token_loss or objective.has_policy_loss))
    )


def gradient_follows_the_teacher(config: DictConfig, facts: Facts) -> Findings:
    objective, loss = facts.objective, config.distillation.distillation_loss
    mode = objective.loss_mode
    if mode in SIGNED_ESTIMATORS and not objective.loss_as_advantage:
        yield Refusal(
            f"{LOSS}.loss_mode={mode} as a direct loss has a gradient that ignores the teacher. "
            f"Set {LOSS}.use_policy_gradient=true, or {LOSS}.loss_mode=reverse_kl."
        )
    # Beside a teacher term, use_policy_gradient is about that term, and our divergences stay direct.
    has_token_advantage = objective.teacher_term or objective.token_advantage
    as_advantage = objective.loss_as_advantage or (mode and loss.use_policy_gradient and not has_token_advantage)
    if as_advantage and mode not in SIGNED_ESTIMATORS and not objective.registered_loss:
        yield Refusal(
            f"{LOSS}.loss_mode={mode} is never negative, so with use_policy_gradient=true it would lower even the "
            f"tokens that the teacher prefers. Set {LOSS}.use_policy_gradient=false, or {LOSS}.loss_mode=k1."
        )
    elif mode in ("k3", "low_var_kl"):
        yield Caution(f"{LOSS}.loss_mode={mode} estimates reverse KL but does not descend it; reverse_kl does.")
    if mode and loss.policy_loss_mode != "vanilla":
        yield Refusal(
            f"{LOSS}.policy_loss_mode={loss.policy_loss_mode} is not implemented by verl. "
            f"Use algorithm=opd_pg with {ACTOR}.policy_loss.loss_mode={loss.policy_loss_mode}."
        )


def support_suits_the_loss(config: DictConfig, facts: Facts) -> Findings:
    loss = config.distillation.distillation_loss
    if not config.distillation.enabled:
        return
    if not facts.objective.divergence:
        is_set = {"support": loss.support != "teacher_topk", "tail": loss.tail == "renormalize"}
        for key, default in (("support", "teacher_topk"), ("tail", "auto")):
            if is_set[key]:
                yield Refusal(
                    f"{LOSS}.{key}={loss[key]} applies only to a divergence, not to loss_mode={shown(loss.loss_mode)}. "
                    f"Set {LOSS}.loss_mode=reverse_kl, or {LOSS}.{key}={default}."
                )
    elif loss.tail == "renormalize" and loss.topk == 1 and loss.support != "full":
        yield Refusal(
            f"{LOSS}.topk=1 with tail=renormalize makes both distributions [1], so the loss is always 0. "
            f"Set {LOSS}.topk=64, or {LOSS}.tail=auto."
        )


def policy_loss_is_used(config: DictConfig, facts: Facts) -> Findings:
    objective, named = facts.objective, config.actor_rollout_ref.actor.policy_loss.loss_mode
    if named != "vanilla" and not objective.has_policy_loss:
        yield Caution(
            f"{ACTOR}.policy_loss.loss_mode={named} is not used, since this run has no advantage for it. "
            "Use algorithm=opd_pg, or set algorithm.teacher_advantage.enabled=true."
        )
    if not (advantage := objective.token_advantage):
        return
    if objective.task_rewards and not objective.reads("advantage", "reward_advantage", "reward", "group_rewards"):
        yield Caution(f"The rewards are not trained on: {advantage} reads neither advantage nor reward_advantage.")
    if not any(field.follows_the_token for field in advantage.fields.values()):
        yield Caution(
            f"{advantage} reads nothing that depends on the sampled token. Unless it looks at later positions, its "
            "expected gradient is 0. Use it in algorithm.token_loss.fn or algorithm.token_weight.fn."
        )


def rewards_are_used(config: DictConfig, facts: Facts) -> Findings:
    algorithm, rollout = config.algorithm, config.actor_rollout_ref.rollout
    if facts.objective.task_rewards:
        if rollout.n == 1 and algorithm.adv_estimator == "dr_grpo" and not config.trainer.val_only:
            yield Refusal(f"{ROLLOUT}.n=1 makes groups of one, whose dr_grpo advantage is always 0. Set {ROLLOUT}.n=8.")
        elif rollout.n == 1 and algorithm.adv_estimator not in ("gae", "reinforce_plus_plus"):
            yield Caution(f"{ROLLOUT}.n=1 makes groups of one, so rewards have no baseline. Set {ROLLOUT}.n=8.")
    elif algorithm.use_kl_in_reward:
        yield Refusal(
            "algorithm.use_kl_in_reward=true changes rewards, which this run does not train on. "
            f"Set algorithm.use_kl_in_reward=false and {ACTOR}.use_kl_loss=true."
        )


def forced_ratio_is_true(config: DictConfig, facts: Facts) -> Findings:
    if config.algorithm.force_on_policy_ratio is not True:
        return
    reasons = reasons_ratio_is_not_one(config, facts.has_dropout)
    for reason in reasons + reasons_of_other_features(config):
        yield Refusal(
            f"algorithm.force_on_policy_ratio=true skips the old-log-prob pass, but {reason.cause}. "
            f"Set {reason.remedy}, or algorithm.force_on_policy_ratio=auto."
        )


def corrections_can_be_computed(config: DictConfig, facts: Facts) -> Findings:
    algorithm, correction = config.algorithm, config.algorithm.rollout_correction
    if correction.bypass_mode:
        key = "algorithm.rollout_correction.bypass_mode"
        conflicts = [reason.cause for reason in reasons_of_other_features(config)]
        if algorithm.force_on_policy_ratio != "auto":
            conflicts.append("algorithm.force_on_policy_ratio asks for another old policy")
        for conflict in conflicts:
            yield Refusal(f"{key}=true takes the sampler as the old policy, but {conflict}. Set {key}=false.")
    if config.trainer.v1.trainer_mode != "sync" and not (correction.rollout_is or correction.bypass_mode):
        yield Caution(
            "Async rollouts are stale, and go uncorrected. Set algorithm.rollout_correction.rollout_is=token."
        )


RULES = (
    teacher_and_loss_agree,
    gradient_follows_the_teacher,
    support_suits_the_loss,
    policy_loss_is_used,
    rewards_are_used,
    forced_ratio_is_true,
    corrections_can_be_computed,
)
