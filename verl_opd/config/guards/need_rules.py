"""Refuses an objective that needs what nothing in the run offers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from omegaconf import DictConfig

from verl_opd.config.given import given_answers_of
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import LOSS, ROLLOUT, Findings, Refusal
from verl_opd.config.objective import is_asked_of
from verl_opd.config.teachers import Teacher
from verl_opd.objectives.needs import Input
from verl_opd.teachers.placements import PLACEMENTS

_FROM_TEACHERS = frozenset().union(*(placement.offers for placement in PLACEMENTS.values()))


@dataclass(frozen=True)
class _Lack:
    input: Input
    why: str  # continues "... needs the input"
    remedy: str | None  # what to set so that the run has it
    teacher: Teacher | None = None  # if it is only that one's


def _lacks(config: DictConfig, facts: Facts) -> Iterator[_Lack]:
    objective = facts.objective
    if not config.distillation.enabled:
        named = "distillation.enabled=true and distillation.teacher_models.teacher_model.model_path"
        yield _Lack(Input.TEACHER_SCORES, ", but distillation.enabled=false", named)
    elif not objective.loss_mode:
        unweighted = f"{LOSS}.loss_mode=reverse_kl (with {LOSS}.distillation_loss_coef=0 it is no loss itself)"
        yield _Lack(Input.DIRECT_LOSS, f", but {LOSS}.loss_mode=null", unweighted)
    if not objective.task_rewards:
        yield _Lack(Input.REWARDS, ", which this run does not train on", "algorithm=opd_grpo")
        if not objective.teacher_term:
            yield _Lack(Input.ADVANTAGE, ", and this run has neither", "algorithm=opd_pg or opd_grpo")
    if (given := given_answers_of(config, objective)) and given.replace_every_rollout:
        key = "distillation.off_policy.share"
        yield _Lack(Input.SCORED_ANSWERS, f", but with {key}=1 the student samples none", f"{key}=0.5")
    if config.actor_rollout_ref.rollout.n == 1:
        yield _Lack(Input.GROUPS, f", but {ROLLOUT}.n=1", f"{ROLLOUT}.n=8")
    for teacher in facts.teachers:
        yield from (replace(lack, teacher=teacher) for lack in _lacks_of(teacher, config, facts))


def _lacks_of(teacher: Teacher, config: DictConfig, facts: Facts) -> Iterator[_Lack]:
    for lacking in _FROM_TEACHERS - teacher.placement.offers:
        better = " or ".join(
            name for name, each in PLACEMENTS.items() if lacking in each.offers and not each.is_student
        )
        yield _Lack(lacking, ", which a server cannot give", f"{teacher.setting('placement')}={better}")
    files = facts.teacher_files.get(teacher.name)
    for support in (Input.TEACHER_STATES, Input.TEACHER_AT_CHOSEN_IDS):
        if teacher.by_bytes:
            yield _Lack(support, f" over the student's ids, but {teacher.named} is compared by bytes", None)
        elif teacher.placement.on_engine and files and (blocker := files.summary.logit_free_blocker):
            yield _Lack(support, f" and a plain head, but for {teacher.model_path} {blocker}", None)
        elif teacher.is_adapter_off and config.distillation.distillation_loss.logit_free is False:
            yield _Lack(support, f", which {LOSS}.logit_free=false hides", f"{LOSS}.logit_free=auto")


def needs_are_met(config: DictConfig, facts: Facts) -> Findings:
    lacks = list(_lacks(config, facts))
    texts = (
        f"{need}{lack.why}. Set {', or '.join(filter(None, [lack.remedy, need.instead]))}."
        for need in facts.objective.needs
        for lack in lacks
        if lack.input is need.input and (lack.teacher is None or is_asked_of(lack.teacher, need))
    )
    yield from map(Refusal, dict.fromkeys(texts))


RULES = (needs_are_met,)
