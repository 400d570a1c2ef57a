"""Each key's own range. These run first, so that the other rules can rely on types."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, MODEL, ROLLOUT, Findings, Refusal, Rewrite, shown
from verl_opd.config.lookups import TRAINER_MODES
from verl_opd.config.objective import SAMPLED_ESTIMATORS, TAIL_CHOICES, VERL_LOSS_MODES
from verl_opd.core.comparison import SUPPORTS
from verl_opd.core.divergences import DIVERGENCES
from verl_opd.core.heads.kernel_choice import KERNELS
from verl_opd.errors import nearest
from verl_opd.objectives.slots import DIVERGENCE, SLOTS
from verl_opd.teachers.placements import PLACEMENTS
from verl_opd.teachers.prompts import SUCCESSFUL_SIBLING

_AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
# verl's trainer does not give these the inputs that they need.
_UNFED_ESTIMATORS = ("remax", "gdpo", "optimal_token_baseline", "tir_optimal_token_baseline")


@dataclass(frozen=True)
class _Range:
    description: str
    accepts: Callable[[Any], bool]
    example: Any
    names: Sequence[str] = ()

    def or_null(self) -> "_Range":
        return _Range(f"{self.description}, or null", lambda v: v is None or self.accepts(v), self.example, self.names)


def _one_of(*choices: Any) -> _Range:
    def accepts(value: Any) -> bool:
        return any(value == choice and type(value) is type(choice) for choice in choices)

    names = [choice for choice in choices if isinstance(choice, str)]
    return _Range(f"one of {', '.join(map(shown, choices))}", accepts, choices[0], names)


def _function(*names: str, example: str | None = "reverse_kl") -> _Range:
    known = _one_of(*dict.fromkeys(names))
    description = f"file.py:function, module:function or {known.description}"
    return _Range(
        description, lambda v: known.accepts(v) or (isinstance(v, str) and ":" in v), example, names
    ).or_null()


def _number(description: str, accepts: Callable[[float], bool], example: float) -> _Range:
    return _Range(description, lambda v: type(v) in (int, float) and math.isfinite(v) and accepts(v), example)


def _count(example: int, least: int = 1) -> _Range:
    return _Range(f"a whole number of at least {least}", lambda v: type(v) is int and v >= least, example)


def _positive(example: float) -> _Range:
    return _number("a number above 0", lambda v: v > 0, example)


def _not_negative(example: float) -> _Range:
    return _number("a number of at least 0", lambda v: v >= 0, example)


def _share(example: float) -> _Range:
    return _number("a number from 0 to 1", lambda v: 0 <= v <= 1, example)


def _text(example: str | None) -> _Range:
    return _Range("text", lambda v: isinstance(v, str) and bool(v), example)


def _ranges(config: DictConfig, facts: Facts) -> dict[str, _Range]:
    switch, automatic = _one_of(True, False), _one_of("auto", True, False)
    url = _Range(
        "a URL that starts with http:// or https://", lambda v: str(v).startswith(("http://", "https://")), None
    )
    estimators = [name for name in facts.registries.estimators if name not in _UNFED_ESTIMATORS]
    ranges = {
        "algorithm.adv_estimator": _one_of(*sorted(estimators, key=lambda name: name != "opd")),
        **{slot.key: _function(*slot.built_ins, example=None) for slot in SLOTS if slot.takes_fields},
        "algorithm.token_loss.coef": _not_negative(1.0),
        "algorithm.teacher_advantage.enabled": switch.or_null(),
        "algorithm.teacher_advantage.coef": _not_negative(1.0),
        "algorithm.teacher_advantage.final_coef": _not_negative(0.0).or_null(),
        "algorithm.teacher_advantage.schedule_steps": _count(100, least=2).or_null(),
        "algorithm.teacher_advantage.discount": _share(0.0),
        "algorithm.teacher_advantage.clip": _positive(10.0).or_null(),
        "algorithm.force_on_policy_ratio": automatic,
        "algorithm.seq_logprob_error_threshold": _number(
            "above 1, which is no error at all", lambda v: v > 1, 2.0
        ).or_null(),
        "algorithm.kl_ctrl.kl_coef": _not_negative(0.001),
        "algorithm.rollout_correction.rollout_is": _one_of("token", "sequence").or_null(),
        "distillation.merge_stop_tokens": switch,
        "distillation.off_policy.share": _share(1.0),
        "distillation.off_policy.response_key": _text("response"),
        "distillation.off_policy.steps": _count(100).or_null(),
        "distillation.off_policy.nll_coef": _not_negative(1.0),
        "distillation.nnodes": _count(0, least=0),
        "distillation.n_gpus_per_node": _count(8, least=0),
        f"{LOSS}.loss_mode": _function(
            *DIVERGENCES, *DIVERGENCE.built_ins, *VERL_LOSS_MODES, *facts.registries.added_losses
        ),
        f"{LOSS}.topk": _count(64),
        f"{LOSS}.support": _one_of(*SUPPORTS),
        f"{LOSS}.tail": _one_of(*TAIL_CHOICES),
        f"{LOSS}.reverse_weight": _share(0.5),
        f"{LOSS}.logit_free": automatic,
        f"{LOSS}.head_kernel": _one_of(*KERNELS),
        f"{LOSS}.use_task_rewards": switch.or_null(),
        f"{LOSS}.use_policy_gradient": _one_of(False, True),
        f"{LOSS}.distillation_loss_coef": _not_negative(1.0),
        f"{LOSS}.loss_max_clamp": _positive(10.0).or_null(),
        f"{LOSS}.log_prob_min_clamp": _number("a number below 0", lambda v: v < 0, -10.0).or_null(),
        "distillation.teacher_requests.max_concurrency": _count(64),
        "distillation.teacher_requests.max_tokens_in_flight": _count(262144).or_null(),
        "distillation.teacher_requests.timeout": _positive(300),
        "distillation.teacher_requests.retries": _count(4, least=0),
        "distillation.teacher_requests.max_failed_share": _number("from 0 to below 1", lambda v: 0 <= v < 1, 0.1),
        "openenv.url": url.or_null(),
        "openenv.max_turns": _count(8),
        "openenv.max_turn_tokens": _count(256).or_null(),
        "openenv.max_sessions": _count(16),
        "openenv.timeout": _positive(60),
        "openenv.show_errors": _one_of(False, True),
        **{f"openenv.headers_from_env.{name}": _text("MY_KEY") for name in config.openenv.headers_from_env},
        "data.train_batch_size": _count(128),
        "data.max_prompt_length": _count(1024),
        "data.max_response_length": _count(2048),
        f"{MODEL}.use_remove_padding": automatic,
        f"{MODEL}.lora_rank": _count(0, least=0),
        f"{MODEL}.lora_adapter_path": _text(None).or_null(),
        f"{ACTOR}.strategy": _one_of("fsdp2", "fsdp")
        if "fsdp_config" in config.actor_rollout_ref.actor
        else _one_of("megatron"),
        f"{ACTOR}.ppo_mini_batch_size": _count(128),
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": _count(1).or_null(),
        f"{ACTOR}.ppo_max_token_len_per_gpu": _count(16384),
        f"{ACTOR}.ppo_epochs": _count(1),
        f"{ACTOR}.loss_agg_mode": _one_of(*_AGGREGATIONS),
        f"{ACTOR}.loss_scale_factor": _positive(2048).or_null(),
        f"{ACTOR}.policy_loss.loss_mode": _one_of(*facts.registries.policy_losses),
        f"{ACTOR}.entropy_coeff": _number("a number", lambda v: True, 0),
        f"{ACTOR}.kl_loss_coef": _not_negative(0.001),
        f"{ACTOR}.kl_loss_type": _one_of(
            "low_var_kl", *(name + plus for name in SAMPLED_ESTIMATORS for plus in ("", "+"))
        ),
        f"{ACTOR}.optim.lr": _not_negative(1e-5),
        f"{ROLLOUT}.name": _one_of("vllm", "sglang", "trtllm", "transformers"),
        f"{ROLLOUT}.n": _count(1),
        f"{ROLLOUT}.val_kwargs.n": _count(1),
        f"{ROLLOUT}.temperature": _not_negative(1.0),
        f"{ROLLOUT}.top_p": _number("above 0 and at most 1", lambda v: 0 < v <= 1, 1.0),
        f"{ROLLOUT}.top_k": _count(-1, least=-1).or_null(),
        f"{ROLLOUT}.tensor_model_parallel_size": _count(1),
        f"{ROLLOUT}.agent.num_workers": _count(8),
        "trainer.nnodes": _count(1),
        "trainer.n_gpus_per_node": _count(1),
        "trainer.total_training_steps": _count(100).or_null(),
        "trainer.total_epochs": _count(1),
        "trainer.save_freq": _count(100, least=-1),
        "trainer.test_freq": _count(20, least=-1),
        "trainer.resume_mode": _one_of("auto", "disable", "resume_path"),
        "trainer.v1.trainer_mode": _one_of(*TRAINER_MODES),
        "trainer.v1.separate_async.parameter_sync_step": _count(1),
        "trainer.quiet": switch,
        "trainer.gpu_memory_gb": _positive(80).or_null(),
        "trainer.max_steps_without_learning": _count(3).or_null(),
        "trainer.max_outage_seconds": _positive(600),
        "trainer.max_reward_seconds": _positive(600),
        "trainer.max_actor_ckpt_to_keep": _count(2, least=-1).or_null(),
        "trainer.max_critic_ckpt_to_keep": _count(2, least=-1).or_null(),
        "trainer.keep_best.count": _count(3).or_null(),
        "trainer.keep_best.metric": _text("val-aux/teacher_kl").or_null(),
        "trainer.keep_best.mode": _one_of("auto", "max", "min"),
    }
    for name in config.distillation.teacher_models:
        teacher = f"distillation.teacher_models.{name}"
        ranges[f"{teacher}.placement"] = _one_of("auto", *PLACEMENTS)
        ranges[f"{teacher}.url"] = url.or_null()
        ranges[f"{teacher}.adapter_path"] = _text(None).or_null()
        ranges[f"{teacher}.prompt_key"] = _text("teacher_prompt").or_null()
        for key in ("served_model_name", "api_key_env", "system_prompt"):
            ranges[f"{teacher}.{key}"] = _text(None).or_null()
        ranges[f"{teacher}.prompt_fn"] = _function(SUCCESSFUL_SIBLING, example=None)
        ranges[f"{teacher}.alignment"] = _one_of("auto", "ids", "bytes")
        ranges[f"{teacher}.chat_template"] = _one_of("auto", "student", "own")
        ranges[f"{teacher}.chat_template_kwargs"] = _Range("a group of keys", OmegaConf.is_dict, None).or_null()
        ranges[f"{teacher}.ema"] = _number("above 0 and at most 1", lambda v: 0 < v <= 1, 0.01).or_null()
        ranges[f"{teacher}.max_token_len_per_gpu"] = _count(65536).or_null()
    return ranges


def values_in_range(config: DictConfig, facts: Facts) -> Findings:
    for key, allowed in _ranges(config, facts).items():
        value = OmegaConf.select(config, key)
        if not allowed.accepts(value):
            guess = nearest(value, allowed.names)
            remedy = f"Did you mean {key}={guess}?" if guess else f"Try {key}={shown(allowed.example)}."
            yield Refusal(f"{key}={shown(value)} must be {allowed.description}. {remedy}")
            yield Rewrite(key, guess or allowed.example, None)  # so that the other rules can still speak
