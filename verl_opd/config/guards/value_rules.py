"""Holds each key to its range: ours from the schema, and those of verl's that the other rules rely on."""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import Field
from pydantic.fields import FieldInfo

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, MODEL, ROLLOUT, Findings, Refusal, Rewrite
from verl_opd.config.lookups import TRAINER_MODES
from verl_opd.config.objective import SAMPLED_ESTIMATORS, VERL_LOSS_MODES
from verl_opd.config.schema.keys import Settings
from verl_opd.config.schema.kinds import ANY_NAME, Automatic, Range, Text, direct_keys_of, function_name, groups_of
from verl_opd.config.wording import override, shown
from verl_opd.core.divergences import DIVERGENCES
from verl_opd.errors import nearest
from verl_opd.objectives.slots import DIVERGENCE

_AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
# verl's trainer does not give these the inputs that they need.
_UNFED_ESTIMATORS = ("remax", "gdpo", "optimal_token_baseline", "tir_optimal_token_baseline")


def _range(kind: Any, example: Any, **bounds: Any) -> Range:
    return Range(FieldInfo.from_annotated_attribute(kind, Field(example, **bounds)))


def _count(example: int, least: int = 1, or_null: bool = False) -> Range:
    return _range(int | None if or_null else int, example, ge=least)


@functools.cache
def _one_of(*choices: str, or_null: bool = False) -> Range:
    kind: Any = Literal[choices]
    return _range(kind | None if or_null else kind, choices[0])


_OURS = {
    path + name: Range(field) for path, group in groups_of(Settings) for name, field in direct_keys_of(group).items()
}
_VERLS = {
    "algorithm.kl_ctrl.kl_coef": _range(float, 0.001, ge=0),
    "algorithm.rollout_correction.rollout_is": _one_of("token", "sequence", or_null=True),
    "distillation.nnodes": _count(0, least=0),
    "distillation.n_gpus_per_node": _count(8, least=0),
    f"{LOSS}.topk": _count(64),
    f"{LOSS}.use_task_rewards": _range(bool | None, True),
    f"{LOSS}.use_policy_gradient": _range(bool, False),
    f"{LOSS}.distillation_loss_coef": _range(float, 1.0, ge=0),
    f"{LOSS}.loss_max_clamp": _range(float | None, 10.0, gt=0),
    f"{LOSS}.log_prob_min_clamp": _range(float | None, -10.0, lt=0),
    "data.train_batch_size": _count(128),
    "data.max_prompt_length": _count(1024),
    "data.max_response_length": _count(2048),
    f"{MODEL}.use_remove_padding": _range(Automatic, "auto"),
    f"{MODEL}.lora_rank": _count(0, least=0),
    f"{MODEL}.lora_adapter_path": _range(Text | None, None),
    f"{ACTOR}.ppo_mini_batch_size": _count(128),
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": _count(1, or_null=True),
    f"{ACTOR}.ppo_max_token_len_per_gpu": _count(16384),
    f"{ACTOR}.ppo_epochs": _count(1),
    f"{ACTOR}.loss_agg_mode": _one_of(*_AGGREGATIONS),
    f"{ACTOR}.loss_scale_factor": _range(float | None, 2048, gt=0),
    f"{ACTOR}.entropy_coeff": _range(float, 0),
    f"{ACTOR}.kl_loss_coef": _range(float, 0.001, ge=0),
    f"{ACTOR}.kl_loss_type": _one_of("low_var_kl", *(name + plus for name in SAMPLED_ESTIMATORS for plus in ("", "+"))),
    f"{ACTOR}.optim.lr": _range(float, 1e-5, ge=0),
    f"{ROLLOUT}.name": _one_of("vllm", "sglang", "trtllm", "transformers"),
    f"{ROLLOUT}.n": _count(1),
    f"{ROLLOUT}.val_kwargs.n": _count(1),
    f"{ROLLOUT}.temperature": _range(float, 1.0, ge=0),
    f"{ROLLOUT}.top_p": _range(float, 1.0, gt=0, le=1),
    f"{ROLLOUT}.top_k": _count(-1, least=-1, or_null=True),
    f"{ROLLOUT}.tensor_model_parallel_size": _count(1),
    f"{ROLLOUT}.agent.num_workers": _count(8),
    "trainer.nnodes": _count(1),
    "trainer.n_gpus_per_node": _count(1),
    "trainer.total_training_steps": _count(100, or_null=True),
    "trainer.total_epochs": _count(1),
    "trainer.save_freq": _count(100, least=-1),
    "trainer.test_freq": _count(20, least=-1),
    "trainer.resume_mode": _one_of("auto", "disable", "resume_path"),
    "trainer.v1.trainer_mode": _one_of(*TRAINER_MODES),
    "trainer.v1.separate_async.parameter_sync_step": _count(1),
    "trainer.max_actor_ckpt_to_keep": _count(2, least=-1, or_null=True),
    "trainer.max_critic_ckpt_to_keep": _count(2, least=-1, or_null=True),
}


def _ranges(config: DictConfig, facts: Facts) -> Iterator[tuple[str, Range]]:
    for key, allowed in (_OURS | _VERLS).items():
        names = config.distillation.teacher_models if ANY_NAME in key else [ANY_NAME]
        yield from ((key.replace(ANY_NAME, name), allowed) for name in names)
    registries, is_fsdp = facts.registries, "fsdp_config" in config.actor_rollout_ref.actor
    estimators = [name for name in registries.estimators if name not in _UNFED_ESTIMATORS]
    losses = function_name(*DIVERGENCES, *DIVERGENCE.built_ins, *VERL_LOSS_MODES, *registries.added_losses)
    yield "algorithm.adv_estimator", _one_of(*sorted(estimators, key=lambda name: name != "opd"))
    yield DIVERGENCE.key, _range(Annotated[str, losses] | None, "reverse_kl")
    yield f"{ACTOR}.policy_loss.loss_mode", _one_of(*registries.policy_losses)
    yield f"{ACTOR}.strategy", _one_of("fsdp2", "fsdp") if is_fsdp else _one_of("megatron")


def values_in_range(config: DictConfig, facts: Facts) -> Findings:
    for key, allowed in _ranges(config, facts):
        value = OmegaConf.select(config, key)
        value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        if not allowed.accepts(value):
            guess = nearest(value, allowed.names)
            remedy = f"Did you mean {key}={guess}?" if guess else f"Try {override(key, allowed.example)}."
            named = key if allowed.may_be_secret and {"@", "?"} & set(str(value)) else f"{key}={shown(value)}"
            yield Refusal(f"{named} must be {allowed}. {remedy}")
            yield Rewrite(key, guess or allowed.example, None)  # so that the other rules can still speak
