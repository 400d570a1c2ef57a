"""The terms of the loss that a config asks for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.schema.keys import TeacherAdvantage
from verl_opd.config.teachers import Teacher, configured_teachers, setting_of
from verl_opd.core.comparison import TruncatedForwardKL
from verl_opd.core.sampled_tail import SAMPLED_TAIL
from verl_opd.objectives.fields import BATCH_SCOPE, ROW_SCOPE
from verl_opd.objectives.needs import Input, Need
from verl_opd.objectives.slots import (
    DIVERGENCE,
    TOKEN_ADVANTAGE,
    TOKEN_LOSS,
    TOKEN_WEIGHT,
    NamedFunction,
    Slot,
    read_function,
)

TRUNCATED_FORWARD_KL = "forward_kl_topk"
# verl's losses on the sampled token alone.
SIGNED_ESTIMATORS = ("k1", "kl")
SAMPLED_ESTIMATORS = (*SIGNED_ESTIMATORS, "abs", "mse", "k2", "low_var_kl", "k3")
VERL_LOSS_MODES = (TRUNCATED_FORWARD_KL, *SAMPLED_ESTIMATORS)
_NEED_OF_SUPPORT = {"student_topk": Input.TEACHER_AT_CHOSEN_IDS, "full": Input.TEACHER_STATES}

# Of a user's entry in verl's registry: what it reads.
RegisteredLoss = Literal["topk", "estimator"] | None


class TeacherTerm(TeacherAdvantage):
    def coef_at(self, step: int, total_steps: int) -> float:
        """`coef` at step 1, and `final_coef` from step `schedule_steps` on."""
        if self.final_coef is None:
            return self.coef
        progress = min(1.0, (step - 1) / max(1, (self.schedule_steps or total_steps) - 1))
        return self.coef + progress * (self.final_coef - self.coef)


@dataclass(frozen=True)
class DivergenceSpec:
    function: NamedFunction
    support: str
    tail: str
    by_teacher: Mapping[str, NamedFunction]  # of those that have one of their own

    def function_of(self, teacher: Teacher) -> NamedFunction:
        return self.by_teacher.get(teacher.name, self.function)


@dataclass(frozen=True)
class Objective:
    loss_mode: str | None  # None: no direct loss
    loss_coef: float
    loss_max_clamp: float | None
    loss_as_advantage: bool  # verl's `use_policy_gradient`, for the modes of its registry
    # What `loss_mode` names. With none of these three, it is one of verl's estimators on the sampled token.
    divergence: DivergenceSpec | None
    truncated_kl: TruncatedForwardKL | None
    registered_loss: RegisteredLoss
    topk: int
    task_rewards: bool
    teacher_term: TeacherTerm | None
    token_advantage: NamedFunction | None
    token_weight: NamedFunction | None
    token_loss: NamedFunction | None
    token_loss_coef: float
    needs: tuple[Need, ...]

    @property
    def has_policy_loss(self) -> bool:
        return self.task_rewards or self.teacher_term is not None or self.token_advantage is not None

    @property
    def follows_verl(self) -> bool:
        """Whether the direct loss is one of verl's registry, and so is weighted and logged as verl does it."""
        return self.loss_mode is not None and self.divergence is None

    @property
    def has_sampled_tail(self) -> bool:
        return self.divergence is not None and self.divergence.tail == SAMPLED_TAIL

    @property
    def uses_rewards(self) -> bool:
        """Otherwise they are only logged."""
        return self.task_rewards or self.need_of(Input.SCORED_ANSWERS) is not None

    @property
    def divergences(self) -> list[NamedFunction]:
        """The run's, and then the teachers' own."""
        return [self.divergence.function, *self.divergence.by_teacher.values()] if self.divergence else []

    @property
    def functions(self) -> list[NamedFunction]:
        return [each for each in (*self.divergences, self.token_advantage, self.token_weight, self.token_loss) if each]

    @property
    def batch_functions(self) -> list[NamedFunction]:
        return [function for function in self.functions if function.scope == BATCH_SCOPE]

    def with_tail(self, tail: str | None) -> "Objective":
        return replace(self, divergence=replace(self.divergence, tail=tail)) if self.divergence and tail else self

    def reads(self, *kinds: str) -> bool:
        return any(function.reads(*kinds) for function in self.functions)

    def need_of(self, wanted: Input, teacher: Teacher | None = None) -> Need | None:
        """Given a teacher, only what is asked of that one."""
        needs = (need for need in self.needs if need.input is wanted)
        return next((need for need in needs if teacher is None or is_asked_of(teacher, need)), None)

    def reads_states_of(self, teacher: Teacher) -> bool:
        """A teacher that has them gives its log-probs at any ids through them."""
        needs = (self.need_of(wanted, teacher) for wanted in _NEED_OF_SUPPORT.values())
        return Input.TEACHER_STATES in teacher.placement.offers and any(needs)

    def asks_for_chosen_ids(self, teacher: Teacher) -> bool:
        """Whether its server gets a second request for each answer, with the student's top k."""
        return not teacher.placement.on_engine and self.need_of(Input.TEACHER_AT_CHOSEN_IDS, teacher) is not None

    def need_naming(self, teacher: Teacher) -> Need | None:
        return next((need for need in self.needs if need.teacher == teacher.name), None)

    def has_divergence_to(self, teacher: Teacher) -> bool:
        return bool(self.loss_mode and (teacher.weight or self.need_of(Input.DIRECT_LOSS, teacher)))


def is_asked_of(teacher: Teacher, need: Need) -> bool:
    return need.teacher == teacher.name if need.teacher else teacher.weight > 0


def function_in(config: DictConfig, slot: Slot, registered_loss: RegisteredLoss) -> NamedFunction | None:
    """Raises UserError where the function cannot be loaded, or does not fit its slot."""
    name = OmegaConf.select(config, slot.key)
    if name is None or (slot is DIVERGENCE and (name in VERL_LOSS_MODES or registered_loss)):
        return None
    shared = shared_options(config) if slot is DIVERGENCE else {}
    scope = OmegaConf.select(config, slot.scope_key) if slot.scope_key else ROW_SCOPE
    return read_function(slot, name, _options(config, slot), shared, scope, configured_teachers(config.distillation))


def divergence_slot_of(teacher: str) -> Slot:
    return replace(DIVERGENCE, key=setting_of(teacher, "loss_mode"))


def teachers_divergence_in(config: DictConfig, teacher: str) -> NamedFunction | None:
    """For a run whose `loss_mode` is a divergence. Options alone are laid over those of that one."""
    slot = divergence_slot_of(teacher)
    name, options = OmegaConf.select(config, slot.key), _options(config, slot)
    if not name and options:
        name, options = OmegaConf.select(config, DIVERGENCE.key), _options(config, DIVERGENCE) | options
    return read_function(slot, name, options, shared_options(config)) if name else None


def _options(config: DictConfig, slot: Slot) -> Any:
    options = OmegaConf.select(config, slot.options_key)
    return OmegaConf.to_container(options, resolve=True) if options else {}


def shared_options(config: DictConfig) -> dict[str, Any]:
    """Keys beside `loss_mode` that reach a divergence's option of the same name."""
    return {"reverse_weight": config.distillation.distillation_loss.reverse_weight}


def teacher_term_of(config: DictConfig) -> TeacherTerm:
    return TeacherTerm.model_validate(dict(config.algorithm.teacher_advantage))


def tail_trained_with(stored: Mapping[str, Any]) -> str | None:
    """From a checkpoint's config. None if its loss had no tail."""
    internal = stored.get("verl_opd") or {}
    if "tail" in internal:
        return str(internal["tail"]) if internal["tail"] else None
    # Earlier releases stored only the user's key, whether the loss read it or not.
    distillation = stored.get("distillation") or {}
    loss = distillation.get("distillation_loss") or {}
    is_divergence = loss.get("loss_mode") not in (None, *VERL_LOSS_MODES) and not internal.get("registered_loss")
    return loss.get("tail") if distillation.get("enabled") and is_divergence and loss.get("support") != "full" else None


def objective_of(config: DictConfig) -> Objective:
    """For a config that has been through the guards."""
    return describe_objective(config, config.verl_opd.get("registered_loss")).with_tail(config.verl_opd.get("tail"))


def describe_objective(config: DictConfig, registered_loss: RegisteredLoss) -> Objective:
    """Under `tail=auto` it has a bucket, until the guards have decided."""
    loss, estimator = config.distillation.distillation_loss, config.algorithm.adv_estimator
    taught = config.distillation.enabled
    mode = loss.loss_mode if taught else None
    divergence = function_in(config, DIVERGENCE, registered_loss) if taught else None
    follows_verl = mode is not None and divergence is None
    advantage, weight, token_loss = (
        function_in(config, slot, None) for slot in (TOKEN_ADVANTAGE, TOKEN_WEIGHT, TOKEN_LOSS)
    )

    has_term = config.algorithm.teacher_advantage.enabled
    if has_term is None:
        has_term = estimator == "opd_grpo" or (estimator == "opd" and loss.use_policy_gradient and not follows_verl)
    if advantage and not any(each and each.reads("advantage") for each in (advantage, weight, token_loss)):
        has_term = False  # nothing would read it
    teachers = configured_teachers(config.distillation) if divergence else {}
    by_teacher = {name: own for name in teachers if (own := teachers_divergence_in(config, name))}
    objective = Objective(
        loss_mode=mode,
        loss_coef=loss.distillation_loss_coef,
        loss_max_clamp=loss.loss_max_clamp,
        loss_as_advantage=follows_verl and loss.use_policy_gradient,
        divergence=DivergenceSpec(divergence, loss.support, "bucket" if loss.tail == "auto" else loss.tail, by_teacher)
        if divergence
        else None,
        truncated_kl=TruncatedForwardKL(loss.log_prob_min_clamp) if mode == TRUNCATED_FORWARD_KL else None,
        registered_loss=registered_loss if taught else None,
        topk=loss.topk,
        task_rewards=estimator != "opd" and not (taught and loss.use_task_rewards is False),
        teacher_term=teacher_term_of(config) if taught and has_term else None,
        token_advantage=advantage,
        token_weight=weight,
        token_loss=token_loss,
        token_loss_coef=config.algorithm.token_loss.coef,
        needs=(),
    )
    return replace(objective, needs=tuple(_needs(config, objective)))


def _needs(config: DictConfig, objective: Objective) -> Iterator[Need]:
    for function in objective.functions:
        yield from function.needs
    if objective.divergence and (support := objective.divergence.support) != "teacher_topk":
        key = "distillation.distillation_loss.support"
        named = (need.teacher for each in objective.functions for need in each.needs if need.input is Input.DIRECT_LOSS)
        for teacher in dict.fromkeys((None, *named)):
            yield Need(_NEED_OF_SUPPORT[support], f"{key}={support}", f"{key}=teacher_topk", teacher)
    if objective.registered_loss:
        # It has no signature to read, so it gets what verl would give it.
        registered = f"the registered loss {objective.loss_mode}"
        yield Need(Input.OLD_LOG_PROBS, registered)
        if objective.registered_loss == "topk":
            yield Need(Input.STUDENT_TOP_K, registered)
    if config.algorithm.teacher_advantage.enabled:
        key = "algorithm.teacher_advantage.enabled"
        yield Need(Input.TEACHER_SCORES, f"{key}=true", f"{key}=null")
    if objective.teacher_term and not objective.teacher_term.refresh:
        yield Need(Input.OLD_LOG_PROBS, "the teacher term")
    if config.actor_rollout_ref.actor.use_kl_loss or config.algorithm.use_kl_in_reward:
        yield Need(Input.REFERENCE, "the KL term")
