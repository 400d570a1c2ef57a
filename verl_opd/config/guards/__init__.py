"""A config in; its rewrites, refusals and plan out. Each rule is a function `(config, facts)` that yields findings."""

import copy

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards import (
    adapter_rules,
    alignment_rules,
    data_rules,
    defaults,
    folder_rules,
    function_rules,
    layout_rules,
    megatron_rules,
    model_rules,
    need_rules,
    objective_rules,
    prompt_rules,
    resume_rules,
    rewrites,
    run_rules,
    sampler_rules,
    server_rules,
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
from verl_opd.config.guards.findings import Caution, Note, Refusal, Refused, Rewrite
from verl_opd.config.guards.plan import describe_plan
from verl_opd.errors import first_line

_ABSENT = object()

# In order: each rule sees the rewrites and the facts of those before it.
_RULES = (
    defaults.missing_keys_get_defaults,
    defaults.objective_keys_are_known,
    defaults.added_teachers_get_defaults,
    read_registries,
    values.values_in_range,
    function_rules.signatures_fit,
    *rewrites.BEFORE_READING,
    read_models,
    alignment_rules.alignments_are_chosen,
    *model_rules.RULES,
    *adapter_rules.RULES,
    megatron_rules.dropout_is_the_engines,
    store_model_summaries,
    rewrites.student_gets_a_chat_template,
    read_data,
    rewrites.no_idle_reward_workers,
    *objective_rules.RULES,
    *sampler_rules.RULES,
    *function_rules.RULES,
    *need_rules.RULES,
    *teacher_rules.RULES,
    *prompt_rules.RULES,
    *alignment_rules.RULES,
    *server_rules.RULES,
    *data_rules.RULES,
    *layout_rules.RULES,
    *megatron_rules.RULES,
    *run_rules.RULES,
    *folder_rules.RULES,
    *resume_rules.RULES,
)


def apply_guards(config: DictConfig, inspector: Inspector, launching: bool) -> str:
    """Rewrites `config` and returns its plan, or raises `Refused` with every problem and leaves it as it was."""
    draft, facts = copy.deepcopy(config), Facts(inspector, launching)
    refusals: list[str] = []
    cautions: list[Caution] = []
    notes: list[Note] = []
    changes: list[Rewrite] = []
    for rule in _RULES:
        for finding in rule(draft, facts):
            if isinstance(finding, Refusal):
                refusals.append(finding.text)
            elif isinstance(finding, Caution):
                cautions.append(finding)
            elif isinstance(finding, Note):
                notes.append(finding)
            elif OmegaConf.select(draft, finding.key, default=_ABSENT) != finding.value:
                _apply(finding, draft)
                changes.append(finding)
    if refusals:
        raise Refused(refusals)
    try:
        inspector.run_verl_checks(draft)
    except Exception as error:
        raise Refused([f"verl's own check fails: {first_line(error)}."]) from None
    for change in changes:
        _apply(change, config)
    return describe_plan(config, [change for change in changes if change.why], cautions, notes)


def _apply(rewrite: Rewrite, config: DictConfig) -> None:
    OmegaConf.update(config, rewrite.key, rewrite.value, merge=False, force_add=True)
