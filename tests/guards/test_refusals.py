"""Each refusal: a mistake, and words of the message that name its key and its remedy."""

import copy
import re

import numpy as np
import pytest
from omegaconf import OmegaConf

from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS, ROLLOUT, TEACHER
from tests.support.teacher_server import serve_teacher
from verl_opd.config.guards import apply_guards
from verl_opd.config.guards.findings import Refused

MODEL = "actor_rollout_ref.model"
SECOND = "+distillation.teacher_models.second"
CORRECTION = "algorithm.rollout_correction"
FORCED = "algorithm=opd_pg algorithm.force_on_policy_ratio=true"
ROUTED = f"data.train_files={{routed}} {SECOND}.model_path={{teacher}}"
VALIDATED = "data.val_files={answered} trainer.test_freq=1 trainer.keep_best.count=1"
BEST = f"{VALIDATED} trainer.keep_best.metric=val-aux/teacher_kl"
SELF = f"{TEACHER}.placement=self {TEACHER}.model_path=null"
MEGATRON = "model_engine=megatron"
SEPARATE = f"trainer.v1.trainer_mode=separate_async {ROLLOUT}.nnodes=1"
INTERLEAVED = " ".join([MEGATRON, *(f"{ACTOR}.megatron.{v}pipeline_model_parallel_size=2" for v in ("", "virtual_"))])
NOWHERE = "http://127.0.0.1:9"

ON_CPU = {
    f"{LOSS}.loss_mode=reverse-kl": f"Did you mean {LOSS}.loss_mode=reverse_kl?",
    f"{LOSS}.topk=0": f"Try {LOSS}.topk=64",
    f"{LOSS}.topk=many": f"{LOSS}.topk=many must be a whole number",
    f"{LOSS}.topk=97": f"Set {LOSS}.topk=96 or less",
    f"{LOSS}.loss_max_clamp=-1": "loss_max_clamp=-1 must be a number above 0",
    f"{LOSS}.reverse_weight=1.5": "reverse_weight=1.5 must be a number from 0 to 1",
    f"{LOSS}.reverse_weight=0.2": f"Set {LOSS}.loss_mode=mixed_kl",
    f"{LOSS}.tail=renormalise": "tail=renormalize?",
    f"{LOSS}.tail=renormalize {LOSS}.topk=1": "the loss is always 0",
    f"{LOSS}.loss_mode=k1": f"ignores the teacher. Set {LOSS}.use_policy_gradient=true",
    f"{LOSS}.loss_mode=kl": f"ignores the teacher. Set {LOSS}.use_policy_gradient=true",
    f"{LOSS}.loss_mode=k3 {LOSS}.use_policy_gradient=true": "lower even the tokens that the teacher prefers",
    f"{LOSS}.loss_mode=k2 {LOSS}.use_policy_gradient=true": "never negative",
    f"{LOSS}.loss_mode=forward_kl_topk {LOSS}.use_policy_gradient=true": "never negative",
    f"algorithm=opd_grpo {LOSS}.loss_mode=k3 {LOSS}.use_policy_gradient=true": "never negative",
    f"algorithm.adv_estimator=grpo {LOSS}.use_policy_gradient=true": "never negative",
    f"{LOSS}.policy_loss_mode=gspo": f"{ACTOR}.policy_loss.loss_mode=gspo",
    f"{LOSS}.loss_mode=k2 {LOSS}.support=full": "support=full applies only to",
    f"{LOSS}.loss_mode=null": "never learnt from",
    "algorithm=opd_pg algorithm.teacher_advantage.coef=0": "never learnt from",
    "algorithm.teacher_advantage.discount=0.5": "has no teacher term",
    "algorithm=opd_pg algorithm.teacher_advantage.discount=2": "discount=2 must be",
    "algorithm.adv_estimator=opd_gpro": "adv_estimator=opd_grpo?",
    "algorithm.adv_estimator=gae": "hardware=cpu has no critic",
    "algorithm=dr_grpo algorithm.adv_estimator=opd": "needs a teacher",
    f"algorithm=opd_grpo {LOSS}.use_task_rewards=false": "use algorithm=opd_pg",
    "algorithm.use_kl_in_reward=true": f"{ACTOR}.use_kl_loss=true",
    f"{FORCED} {ACTOR}.ppo_mini_batch_size=2": f"make 4 updates per batch. Set {ACTOR}.ppo_mini_batch_size=8",
    f"{FORCED} {ACTOR}.ppo_epochs=2": f"Set {ACTOR}.ppo_epochs=1",
    f"{FORCED} +{MODEL}.override_config.attention_dropout=0.1": "has dropout",
    f"{FORCED} algorithm=opd_grpo algorithm.use_kl_in_reward=true": "algorithm.use_kl_in_reward=false",
    f"{FORCED} {CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_batch_normalize=true": "batch_normalize=false",
    f"{FORCED} {CORRECTION}.bypass_mode=true": "bypass_mode=false",
    f"{CORRECTION}.rollout_is=tokens": "rollout_is=token?",
    f"{CORRECTION}.rollout_rs=token_k1": "rollout_rs_threshold",
    f"{CORRECTION}.rollout_is=token {ROLLOUT}.logprobs_mode=raw_logits": "logprobs_mode=processed_logprobs",
    "algorithm.seq_logprob_error_threshold=0.5": "must be a number above 1",
    f"{LOSS}.head_kernel=triton": "needs a GPU, and this run has hardware=cpu",
    f"{TEACHER}.model_path=null": f"{TEACHER}.model_path is not set",
    f"{TEACHER}.model_path=/no/such/model": "is not a folder",
    f"{TEACHER}.model_path={{root}}/empty": "cannot be read",
    f"{TEACHER}.model_path={{no_weights}}": "holds no weights",
    f"{TEACHER}.model_path={{other_words}}": "have different tokenizers: id 4 is 'w83' for one and 'user'",
    f"{TEACHER}.model_path={{short}}": "is 40 tokens, and it must read 42",
    f"{MODEL}.path=null": f"{MODEL}.path is not set",
    f"{MODEL}.path={{short}}": f"the context of {MODEL}.path is 40",
    f"algorithm=dr_grpo {MODEL}.path={{base_student}}": f"Set {MODEL}.custom_chat_template",
    f"{TEACHER}.placement=colocate": "placement=colocated?",
    f"{TEACHER}.placement=url": f"{TEACHER}.url is not set",
    f"{TEACHER}.url=localhost:8000": "starts with http://",
    f"{TEACHER}.url={NOWHERE}": f"{TEACHER}.url: ",
    f"{TEACHER}.ema=0.1": f"Set {TEACHER}.placement=self",
    f"{TEACHER}.placement=self": "is the student itself",
    f"{TEACHER}.placement=pool {LOSS}.support=full": f"a server cannot give. Set {TEACHER}.placement=colocated",
    f"{TEACHER}.model_path={{capped}} {LOSS}.support=full": "a plain head",
    f"{SELF} {MODEL}.lora_rank=4 {LOSS}.support=full {LOSS}.logit_free=false": ("logit_free=auto"),
    f"{TEACHER}.prompt_key=hint": "8 rows of data.train_files have no text or chat",
    f"{TEACHER}.prompt_key=partial data.train_files={{hinted}}": "4 rows of data.train_files",
    f"{TEACHER}.prompt_key=hint data.train_files={{hinted}}": "it must read 315",
    ROUTED: f"{TEACHER}.key is not set",
    f"{ROUTED} {TEACHER}.key=a": "data_source=b, and no teacher has that key",
    f"{ROUTED} {TEACHER}.key=a {SECOND}.key=a": "data_source=b, and no teacher has that key",
    f"{ROUTED} {TEACHER}.key=a {SECOND}.key=b distillation.teacher_key=topic": (
        "no column distillation.teacher_key=topic"
    ),
    f"{ROUTED} {TEACHER}.key=a {SECOND}.key=b {SECOND}.placment=pool": (
        "Did you mean distillation.teacher_models.second.placement?"
    ),
    f"{ROUTED} {TEACHER}.key=a {SECOND}.key=b distillation.nnodes=1": f"{TEACHER}.num_replicas=0",
    f"{SECOND}=some/model": "must be a group of keys",
    f"{TEACHER}.placement=pool {TEACHER}.inference.tensor_model_parallel_size=2": "take 2 devices",
    f"{MODEL}.path={{capped}} {LOSS}.logit_free=true": "a soft cap or a scale). Set",
    f"{MODEL}.path={{biased}} {LOSS}.logit_free=true": "has a bias",
    "data.train_files=null": "data.train_files is not set",
    "data.train_files=/no/such.parquet": "/no/such.parquet, which does not exist",
    "data.val_files={root}/broken.parquet": "cannot be read",
    "data.train_files={root}/plain.jsonl": "Convert it with `verl-opd prepare`",
    "data.train_batch_size=9": "has 8 prompts, but one batch is data.train_batch_size=9",
    "data.max_prompt_length=9": "has 8 prompts, of which 1 fit data.max_prompt_length=9",
    "data.train_files={pictured}": "has no processor",
    "algorithm=opd_grpo data.train_files={data}": "without an answer",
    "algorithm=opd_grpo data.train_files={routed}": "no reward for data_source=a",
    "reward.custom_reward_function.path=/no/such.py": "cannot be loaded",
    "trainer.test_freq=5": "data.val_files is not set",
    f"{ACTOR}.ppo_mini_batch_size=3": "does not divide data.train_batch_size=8",
    f"{ACTOR}.ppo_mini_batch_size=1 trainer.n_gpus_per_node=2": "cannot be shared by 2 ranks",
    f"{ACTOR}.ppo_mini_batch_size=4 {ACTOR}.use_dynamic_bsz=false {ACTOR}.ppo_micro_batch_size_per_gpu=3": (
        "does not divide a rank's 4"
    ),
    f"{ACTOR}.use_dynamic_bsz=false": "ppo_micro_batch_size_per_gpu=1",
    f"{ACTOR}.ulysses_sequence_parallel_size=2 trainer.n_gpus_per_node=2": (
        "silently wrong with attn_implementation=sdpa"
    ),
    f"{ACTOR}.strategy=fsdp": "hardware=cpu runs FSDP2 only",
    f"{ACTOR}.calculate_sum_pi_squared=true": "Set it to false",
    f"{ROLLOUT}.tensor_model_parallel_size=2": "runs each server in one process",
    f"{ROLLOUT}.agent.agent_loop_manager_class=my.Manager": "agent_loop_config_path",
    "trainer.nnodes=2": "one machine",
    "trainer.use_v1=false": "Set trainer.use_v1=true",
    "trainer.v1.trainer_mode=async": "trainer_mode=sync?",
    "trainer.v1.trainer_mode=separate_async trainer.v1.separate_async.parameter_sync_step=2": (
        f"Set {ACTOR}.ppo_mini_batch_size=4"
    ),
    "trainer.v1.trainer_mode=separate_async trainer.v1.separate_async.parameter_sync_step=3": (
        "Set data.train_batch_size=24"
    ),
    "trainer.default_local_dir={root}/broken.parquet/run": "cannot be written",
    "trainer.resume_mode=resume_path": "is no checkpoint",
    "trainer.keep_best.count=2": "work only together",
    f"{BEST} trainer.test_freq=-1": "Set trainer.test_freq=20",
    f"{BEST} trainer.max_actor_ckpt_to_keep=1": "would delete what trainer.keep_best keeps",
    f"{VALIDATED} trainer.keep_best.metric=accuracy": "Try trainer.keep_best.metric=val-core/openai/gsm8k/acc/mean@1",
    f"openenv.url={NOWHERE}": "openenv.url: ",
    f"openenv.url={NOWHERE} openenv.app=a:b": "both name an environment",
    "openenv.app=no_such_module:app": "openenv.app=no_such_module:app",
    "openenv.app=verl_opd.demo.game:app openenv.action_fn=json:nothing": (
        "openenv.action_fn=json:nothing cannot be loaded"
    ),
}
ON_GPUS = {
    f"{ROLLOUT}.name=sglang": "verl's installation guide",
    f"+{MODEL}.override_config.attn_implementation=flash_attention_2": "needs flash-attn, which is not installed",
    f"{ROLLOUT}.tensor_model_parallel_size=3": "does not divide the trainer's 8",
    f"{ACTOR}.ulysses_sequence_parallel_size=3": "need a multiple of 3",
    "trainer.v1.trainer_mode=separate_async": f"Set {ROLLOUT}.nnodes=1",
    f"{MEGATRON} {LOSS}.logit_free=true {MODEL}.mtp.enable=true": "multi-token prediction shares its head",
    f"{MEGATRON} {LOSS}.support=full actor_rollout_ref.ref.megatron.use_megatron_fsdp=true": "frees the head's weight",
    f"{LOSS}.head_kernel=triton {LOSS}.logit_free=false": "would not be used",
    f"{LOSS}.head_kernel=cuda": "triton",
    f"{MEGATRON} {ACTOR}.megatron.pad_to_length=true": "megatron.pad_to_length=false",
    f"{MEGATRON} {ACTOR}.megatron.dynamic_context_parallel=true": "megatron.dynamic_context_parallel=false",
    f"{MEGATRON} {FORCED} {ACTOR}.megatron.router_replay.mode=R2": "router_replay.mode=disabled",
    f"{MEGATRON} {SELF} {TEACHER}.ema=0.1": "needs fp32 weights",
    f"{ACTOR}.strategy=fsdp {SELF} {TEACHER}.ema=0.1": f"Set {ACTOR}.strategy=fsdp2",
    f"{SEPARATE} {ROLLOUT}.n_gpus_per_node=3 {ROLLOUT}.tensor_model_parallel_size=2": "the rollout pool's 3",
    f"{INTERLEAVED} {ACTOR}.ppo_mini_batch_size=4": "ppo_mini_batch_size to a multiple of 8",
    f"{MODEL}.lora.rank=8": f"Set {MODEL}.lora.rank=0 and {MODEL}.lora_rank=8",
    f"{MEGATRON} {MODEL}.lora_rank=8": f"Set {MODEL}.lora_rank=0 and {MODEL}.lora.rank=8",
    f"{MEGATRON} {MODEL}.lora_adapter_path=a": f"{MODEL}.lora.adapter_path=a",
    "trainer.nnodes=2 openenv.app=verl_opd.demo.game:app": "which other nodes of trainer.nnodes=2 cannot reach",
    f"trainer.nnodes=2 openenv.url={NOWHERE}": f"openenv.url={NOWHERE} means another machine on each node",
    f"trainer.nnodes=2 {TEACHER}.url=http://localhost:9": f"Set {TEACHER}.url to a host name",
    f"trainer.nnodes=2 {TEACHER}.url=http://[::1]:9": f"Set {TEACHER}.url to a host name",
    f"{SEPARATE} {ROLLOUT}.nnodes=2 {TEACHER}.url={NOWHERE}": f"on each node of {ROLLOUT}.nnodes=2",
    "trainer.default_local_dir={root}/working_dir_files/_ray_pkg_0/run": "which Ray deletes afterwards",
    f"{TEACHER}.max_token_len_per_gpu=0": f"Try {TEACHER}.max_token_len_per_gpu=65536",
}


@pytest.mark.parametrize(("mistake", "hardware"), [*((m, "cpu") for m in ON_CPU), *((m, None) for m in ON_GPUS)])
def test_a_mistake_is_refused_by_name(guard, mistake, hardware):
    with pytest.raises(Refused) as refused:
        guard(*mistake.split(), hardware=hardware)
    assert (ON_CPU | ON_GPUS)[mistake] in str(refused.value)
    config = config_with("algorithm=opd", *([MEGATRON] if MEGATRON in mistake else []))
    remedies = " ".join(re.findall(r"(?:Set|Try|Add|Use|Did you mean) .*", str(refused.value)))
    for key in re.findall(r"(?<![\w.+/])([a-z_]+(?:\.\w+)+)=", remedies):  # each can be pasted without a +
        assert OmegaConf.select(config, key.replace(".second.", ".teacher_model."), default=...) is not ..., key


def test_all_mistakes_are_reported_at_once_and_the_config_is_left_alone(guard, inspector):
    config = guard().config
    config.distillation.distillation_loss.topk = 0
    config.distillation.teacher_models.teacher_model.model_path = "/no/such/model"
    config.data.train_batch_size, config.trainer.use_v1 = 16, False
    before = copy.deepcopy(config)
    with pytest.raises(Refused) as refused:
        apply_guards(config, inspector, launching=True)
    assert len(refused.value.refusals) == 4 and config == before


@pytest.mark.parametrize(
    ("server", "flag"),
    [
        ({"max_logprobs": 4}, "--max-logprobs 8"),
        ({"max_model_len": 42}, "--max-model-len 43"),
        ({"model": "other"}, "served_model_name=other"),
    ],
)
def test_the_probe_names_the_server_flag_and_check_does_not_probe(guard, tiny, server, flag):
    with serve_teacher(lambda ids: np.full((len(ids), 96), -5.0), **{"model": tiny.teacher} | server) as teacher:
        assert "not contacted" in guard(f"{TEACHER}.url={teacher.url}", launching=False).plan
        assert teacher.paths == []
        with pytest.raises(Refused, match=flag):
            guard(f"{TEACHER}.url={teacher.url}")
