"""The terms of the loss that a config asks for."""

from dataclasses import dataclass

from omegaconf import DictConfig

from verl_opd.core.comparison import DivergenceChoice, TruncatedForwardKL
from verl_opd.core.divergences import DIVERGENCES, named_divergence
from verl_opd.objectives.needs import Input, Need

TRUNCATED_FORWARD_KL = "forward_kl_topk"
# verl's losses on the sampled token alone.
SIGNED_ESTIMATORS = ("k1", "kl")
SAMPLED_ESTIMATORS = (*SIGNED_ESTIMATORS, "abs", "mse", "k2", "low_var_kl", "k3")
VERL_LOSS_MODES = (TRUNCATED_FORWARD_KL, *SAMPLED_ESTIMATORS)


@dataclass(frozen=True)
class TeacherTerm:
    coef: float = 1.0
    final_coef: float | None = None
    schedule_steps: int | None = None
    discount: float = 0.0
    clip: float | None = None

    def coef_at(self, step: int, total_steps: int) -> float:
        """`coef` at step 1, and `final_coef` from step `schedule_steps` on."""
        if self.final_coef is None:
            return self.coef
        progress = min(1.0, (step - 1) / max(1, (self.schedule_steps or total_steps) - 1))
        return self.coef + progress * (self.final_coef - self.coef)


@dataclass(frozen=True)
class Objective:
    loss_mode: str | None  # None: no distillation loss
    loss_coef: float
    loss_max_clamp: float | None
    loss_as_advantage: bool  # verl's `use_policy_gradient`, for k1
    divergence: DivergenceChoice | TruncatedForwardKL | None  # where `loss_mode` needs more than the sampled token
    topk: int
    task_rewards: bool
    teacher_term: TeacherTerm | None
    needs: tuple[Need, ...]

    @property
    def has_policy_loss(self) -> bool:
        return self.task_rewards or self.teacher_term is not None

    def need_of(self, wanted: Input) -> Need | None:
        return next((need for need in self.needs if need.input is wanted), None)


def objective_of(config: DictConfig) -> Objective:
    loss, estimator = config.distillation.distillation_loss, config.algorithm.adv_estimator
    taught = config.distillation.enabled
    mode = loss.loss_mode if taught else None
    verls_own = mode in VERL_LOSS_MODES
    has_term = estimator == "opd_grpo" or (estimator == "opd" and loss.use_policy_gradient and not verls_own)
    divergence: DivergenceChoice | TruncatedForwardKL | None = None
    needs = []
    if mode in DIVERGENCES:
        divergence = DivergenceChoice(named_divergence(mode, loss.reverse_weight), loss.support, loss.tail)
        if loss.support != "teacher_topk":
            key = "distillation.distillation_loss.support"
            needs.append(Need(Input.TEACHER_STATES, f"{key}={loss.support}", f"{key}=teacher_topk"))
    elif mode == TRUNCATED_FORWARD_KL:
        divergence = TruncatedForwardKL(loss.log_prob_min_clamp)
    if config.actor_rollout_ref.actor.use_kl_loss or config.algorithm.use_kl_in_reward:
        needs.append(Need(Input.REFERENCE, "the KL term"))
    return Objective(
        loss_mode=mode,
        loss_coef=loss.distillation_loss_coef,
        loss_max_clamp=loss.loss_max_clamp,
        loss_as_advantage=verls_own and loss.use_policy_gradient,
        divergence=divergence,
        topk=loss.topk,
        task_rewards=estimator != "opd" and not (taught and loss.use_task_rewards is False),
        teacher_term=TeacherTerm(**config.algorithm.teacher_advantage) if taught and has_term else None,
        needs=tuple(needs),
    )
