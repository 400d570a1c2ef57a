"""Turns a training launch into that of `verl-opd eval`, and refuses what that command cannot do."""

import copy
from dataclasses import asdict

from omegaconf import DictConfig

from verl_opd.config.guards import inputs
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, Caution, Findings, Refusal, Rewrite
from verl_opd.config.guards.reward_rules import HOW_TO_SCORE, sources_of_validation
from verl_opd.config.lookups import is_megatron
from verl_opd.config.routing import EVERY_ROW
from verl_opd.config.teachers import describe_teachers
from verl_opd.runs.scores import BASE


def nothing_is_trained(config: DictConfig, facts: Facts) -> Findings:
    if not config.data.val_files:
        yield Refusal("`eval` needs data.val_files. Set it to a file that `verl-opd prepare` has written.")
        return
    yield Rewrite("trainer.val_only", True, None)
    yield from (Rewrite(f"trainer.keep_best.{key}", None, None) for key in ("count", "metric"))
    # Checkpoints are read as transformers reads them, so their ranks and engine need not be this launch's.
    yield Rewrite("trainer.resume_mode", "disable", None)


def candidates_are_described(config: DictConfig, facts: Facts) -> Findings:
    """Teachers without keys, whose names choose no row, cannot be meant for routing. Each then gets every row."""
    yield from inputs.teachers_are_described(config, facts)
    column, entries = config.distillation.teacher_key, config.distillation.teacher_models
    routed = [teacher.name for teacher in facts.teachers if teacher.key != EVERY_ROW]
    if not routed or facts.may_hide_columns or any(entries[name].key is not None for name in routed):
        return
    if any(
        column in table.column_names and set(map(str, table[column])) & {*routed} for table in facts.tables.values()
    ):
        return
    keyed = copy.deepcopy(config)
    for name in routed:
        keyed.distillation.teacher_models[name].key = EVERY_ROW
    summaries = {name: asdict(files.summary) for name, files in facts.teacher_files.items()}
    facts.teachers = describe_teachers(keyed, summaries)
    yield Caution(f"No key routes a row to {' or '.join(routed)}, so each teacher gets every row of data.val_files.")


def candidates_get_every_row(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        if len(facts.teachers) > 1 and teacher.key == EVERY_ROW:
            yield Rewrite(teacher.setting("key"), EVERY_ROW, None)


def scores_can_be_given(config: DictConfig, facts: Facts) -> Findings:
    if config.reward.reward_model.enable:
        yield Refusal("`eval` runs no reward model. Launch main_ppo with trainer.val_only=true for each model instead.")
    if is_megatron(config) and config.actor_rollout_ref.model.lora.adapter_path:
        yield Refusal(
            f"`eval` cannot read {MODEL}.lora.adapter_path, which is in Megatron's own format. Set it to null. `base` "
            "is then the model without that adapter, and the checkpoints are not affected."
        )
    sources = sources_of_validation(config, facts)
    if config.trainer.val_only and sources and not any(sources.values()):
        yield Refusal(f"Nothing can score the prompts of data.val_files. {HOW_TO_SCORE}")
    for teacher in facts.teachers:
        if teacher.name == BASE or teacher.name.startswith("global_step_"):
            yield Refusal(f"`eval` uses the name {teacher.name} for a student. Give that teacher another name.")
