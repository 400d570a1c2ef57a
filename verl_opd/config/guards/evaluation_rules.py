"""Turns a training launch into that of `verl-opd eval`, and refuses what that command cannot do."""

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, Findings, Refusal, Rewrite
from verl_opd.config.guards.reward_rules import HOW_TO_SCORE, sources_of_validation
from verl_opd.config.lookups import is_megatron
from verl_opd.runs.scores import BASE


def nothing_is_trained(config: DictConfig, facts: Facts) -> Findings:
    if not config.data.val_files:
        yield Refusal("`eval` needs data.val_files. Set it to a file that `verl-opd prepare` has written.")
        return
    yield Rewrite("trainer.val_only", True, None)
    yield from (Rewrite(f"trainer.keep_best.{key}", None, None) for key in ("count", "metric"))
    # Checkpoints are read as transformers reads them, so their ranks and engine need not be this launch's.
    yield Rewrite("trainer.resume_mode", "disable", None)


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
