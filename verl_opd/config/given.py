"""Which prompts train on an answer from the data, and when."""

import hashlib
from dataclasses import dataclass

from omegaconf import DictConfig

from verl_opd.config.lookups import given_column
from verl_opd.config.objective import Objective
from verl_opd.objectives.needs import Input


@dataclass(frozen=True)
class GivenAnswers:
    share: float
    column: str
    steps: int | None  # None: all
    nll_coef: float
    seed: int
    are_taught: bool  # whether any of their losses reads the teacher
    learn_untaught: bool  # whether any does without it

    def share_at(self, step: int) -> float:
        return self.share if self.steps is None or step <= self.steps else 0.0

    def chooses(self, step: int, row_text: str) -> bool:
        """By the row's text, since its place differs between launches and its `index` may be 0 in every row."""
        digest = hashlib.sha256(f"{self.seed} {step} {row_text}".encode(errors="replace")).digest()
        return int.from_bytes(digest[:6], "big") < self.share_at(step) * 2**48

    @property
    def replace_every_rollout(self) -> bool:
        return self.share == 1 and self.steps is None


def given_answers_of(config: DictConfig, objective: Objective) -> GivenAnswers | None:
    keys = config.distillation.off_policy
    if not (column := given_column(config)):
        return None
    has_token_loss = bool(objective.token_loss and objective.token_loss_coef)
    return GivenAnswers(
        share=keys.share,
        column=column,
        steps=keys.steps,
        nll_coef=keys.nll_coef,
        seed=config.data.seed or 0,
        are_taught=_has_direct_loss(objective) or (has_token_loss and _token_loss_reads_teacher(objective)),
        learn_untaught=bool(keys.nll_coef) or (has_token_loss and not _token_loss_reads_teacher(objective)),
    )


def _has_direct_loss(objective: Objective) -> bool:
    return bool(objective.loss_mode and objective.loss_coef and not objective.loss_as_advantage)


def _token_loss_reads_teacher(objective: Objective) -> bool:
    functions = filter(None, (objective.token_loss, objective.token_weight))
    return any(need.input is Input.TEACHER_SCORES for function in functions for need in function.needs)
