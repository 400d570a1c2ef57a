"""A config in; its rewrites, refusals and plan out. Each rule is a function `(config, facts)` that yields findings."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards import (
    adapter_rules,
    alignment_rules,
    data_rules,
    defaults,
    evaluation_rules,
    folder_rules,
    function_rules,
    generation_rules,
    given_rules,
    head_rules,
    layout_rules,
    megatron_rules,
    memory_rules,
    model_rules,
    need_rules,
    objective_rules,
    prompt_rules,
    resume_rules,
    reward_rules,
    rewrites,
    run_rules,
    sampler_rules,
    server_rules,
    tail_rules,
    teacher_rules,
    values,
)
from verl_opd.config.guards.facts import (
    Facts,
    Inspector,
    read_data,
    read_models,
    read_registries,
    store_model_summaries,
)
from verl_opd.config.guards.findings import Caution, Findings, Note, Refusal, Refused, Rewrite
from verl_opd.config.guards.plan import describe_plan
from verl_opd.errors import first_line

_ABSENT = object()

# In order: each rule sees the rewrites and the facts of those before it.
_KEY_RULES = (
    defaults.missing_keys_get_defaults,
    defaults.objective_keys_are_known,
    defaults.added_teachers_get_defaults,
    read_registries,
    values.values_in_range,
)
_RULES = (
    *_KEY_RULES,
    function_rules.signatures_fit,
    *rewrites.BEFORE_READING,
    read_models,
    alignment_rules.alignments_are_chosen,
    *model_rules.RULES,
    *adapter_rules.RULES,
    megatron_rules.dropout_is_the_engines,
    *head_rules.RULES,
    store_model_summaries,
    rewrites.student_gets_a_chat_template,
    read_data,
    rewrites.no_idle_reward_workers,
    *objective_rules.RULES,
    alignment_rules.bytes_are_known,
    tail_rules.tail_is_chosen,
    *sampler_rules.RULES,
    *function_rules.RULES,
    *need_rules.RULES,
    *teacher_rules.RULES,
    *prompt_rules.RULES,
    *alignment_rules.RULES,
    *server_rules.RULES,
    *data_rules.RULES,
    *reward_rules.RULES,
    *given_rules.RULES,
    *layout_rules.RULES,
    *megatron_rules.RULES,
    *run_rules.RULES,
    *folder_rules.RULES,
    *resume_rules.RULES,
)
_GENERATION_RULES = (
    *_KEY_RULES,
    generation_rules.named_teachers_are_on,
    rewrites.sampled_prompts_stay_the_same,
    read_models,
    model_rules.files_fit,
    rewrites.student_gets_a_chat_template,
    teacher_rules.placement_is_complete,
    teacher_rules.teachers_can_be_told_apart,
    *generation_rules.RULES,
)


@dataclass
class _Outcome:
    draft: DictConfig
    cautions: list[Caution] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    changes: list[Rewrite] = field(default_factory=list)


def apply_guards(config: DictConfig, inspector: Inspector, launching: bool) -> str:
    """Rewrites `config` and returns its plan, or raises `Refused` with every problem and leaves it as it was."""
    facts = Facts(inspector, launching)
    outcome = _follow(_RULES, config, facts)
    try:
        inspector.run_verl_checks(outcome.draft)
    except Exception as error:
        raise Refused([f"verl's own check fails: {first_line(error)}."]) from None
    for finding in memory_rules.memory_is_estimated(outcome.draft, facts):  # only a sound config has an estimate
        (outcome.notes if isinstance(finding, Note) else outcome.cautions).append(finding)  # type: ignore[arg-type]
    for change in outcome.changes:
        _apply(change, config)
    return describe_plan(config, [change for change in outcome.changes if change.why], outcome.cautions, outcome.notes)


def guard_generation(config: DictConfig, inspector: Inspector) -> tuple[DictConfig, Facts]:
    """Only the rules that concern the teachers' own answers. Gives a rewritten copy, or raises `Refused`."""
    facts = Facts(inspector, launching=True)
    return _follow(_GENERATION_RULES, config, facts).draft, facts


def guard_evaluation(config: DictConfig, inspector: Inspector) -> tuple[DictConfig, Facts, list[str]]:
    """Gives a rewritten copy and the warnings about the validation prompts, or raises `Refused`."""
    facts = Facts(inspector, launching=True)
    outcome = _follow(
        (evaluation_rules.nothing_is_trained, *_RULES, evaluation_rules.scores_can_be_given), config, facts
    )
    return outcome.draft, facts, [each.text for each in outcome.cautions if "data.val_files" in each.text]


def _follow(rules: Sequence[Callable[[DictConfig, Facts], Findings]], config: DictConfig, facts: Facts) -> _Outcome:
    outcome, refusals = _Outcome(copy.deepcopy(config)), []
    for rule in rules:
        for finding in rule(outcome.draft, facts):
            if isinstance(finding, Refusal):
                refusals.append(finding.text)
            elif isinstance(finding, Caution):
                outcome.cautions.append(finding)
            elif isinstance(finding, Note):
                outcome.notes.append(finding)
            elif OmegaConf.select(outcome.draft, finding.key, default=_ABSENT) != finding.value:
                _apply(finding, outcome.draft)
                outcome.changes.append(finding)
    if refusals:
        raise Refused(refusals)
    return outcome


def _apply(rewrite: Rewrite, config: DictConfig) -> None:
    OmegaConf.update(config, rewrite.key, rewrite.value, merge=False, force_add=True)
