"""The engine settings that a teacher in the trainer is built with."""

import pytest

from tests.support.configs import config_with
from tests.support.runs import ACTOR, TEACHER
from verl_opd.config.teachers import teachers_of, token_budget
from verl_opd.integration.worker.local_teachers import engine_config_of, model_config_of

MODEL, REF = "actor_rollout_ref.model", "actor_rollout_ref.ref"


def engine(*overrides):
    config = config_with("algorithm=opd", *overrides)
    return engine_config_of(teachers_of(config)[0], config.actor_rollout_ref)


@pytest.mark.parametrize("placement", ["colocated", "self"])
def test_on_megatron_only_a_self_teacher_loads_the_students_checkpoint(placement):
    sections = (f"{ACTOR}.megatron", "actor_rollout_ref.ref.megatron")
    keys = ("use_dist_checkpointing=true", "dist_checkpointing_path=student")
    checkpoint = [f"{section}.{key}" for section in sections for key in keys]
    built = engine("model_engine=megatron", f"{TEACHER}.placement={placement}", *checkpoint)
    assert built.use_dist_checkpointing == (placement == "self")


def test_on_megatron_the_layout_is_the_students():
    sizes = [f"{ACTOR}.megatron.context_parallel_size=2", "actor_rollout_ref.ref.megatron.context_parallel_size=4"]
    assert engine("model_engine=megatron", *sizes).context_parallel_size == 2


@pytest.mark.parametrize("algorithm", ["opd", "opd_pg", "opd_grpo"])
def test_frozen_weights_are_kept_as_they_compute_unless_the_user_says_otherwise(algorithm):
    preset = f"algorithm={algorithm}"
    assert engine(preset).model_dtype == "bf16"
    assert engine(preset, "hardware=cpu").model_dtype == "fp32"
    assert engine(preset, f"{REF}.fsdp_config.model_dtype=fp32").model_dtype == "fp32"
    assert engine(preset, f"{TEACHER}.placement=self", f"{TEACHER}.ema=0.1").model_dtype == "fp32"


@pytest.mark.parametrize("placement", ["colocated", "self"])
def test_on_megatron_fp8_and_mtp_are_not_inherited(placement):
    keys = ("fp8=hybrid", "fp8_recipe=blockwise", "fp8_param=true", "mtp_num_layers=1", "moe_router_dtype=fp32")
    students = [f"+{ACTOR}.megatron.override_transformer_config.{key}" for key in keys]
    overrides = ("model_engine=megatron", f"{TEACHER}.placement={placement}", *students)
    inherited = engine(*overrides).override_transformer_config
    assert inherited.moe_router_dtype == "fp32" and not [key for key in inherited if key[:3] in ("fp8", "mtp")]
    own = engine(*overrides, f"+{REF}.megatron.override_transformer_config.fp8=hybrid")
    assert own.override_transformer_config == {"fp8": "hybrid"}
    config = config_with("algorithm=opd", *overrides, f"{MODEL}.mtp.enable=true")
    model = model_config_of(teachers_of(config)[0], config.actor_rollout_ref)
    assert not model.get("mtp", {}).get("enable") and config.actor_rollout_ref.model.mtp.enable


FIXED = f"{ACTOR}.use_dynamic_bsz=false {ACTOR}.ppo_micro_batch_size_per_gpu=2"


@pytest.mark.parametrize(
    ("overrides", "streams_without_logits", "tokens"),
    [
        ("recipe=qwen3_1p7b", True, 8 * 8192),
        ("recipe=qwen3_1p7b", False, 8192),
        ("", True, 65536),
        (f"{ACTOR}.ppo_max_token_len_per_gpu=100000", True, 100000),
        (f"{ACTOR}.ppo_max_token_len_per_gpu=4096 +{MODEL}.override_config.attn_implementation=sdpa", True, 16384),
        (f"{REF}.log_prob_max_token_len_per_gpu=5000", True, 5000),
        (f"{TEACHER}.max_token_len_per_gpu=7000", False, 7000),
        (f"{TEACHER}.placement=self", True, 16384),
        (f"{TEACHER}.placement=self {TEACHER}.prompt_key=hint", True, 65536),
        (FIXED, True, 8 * 2 * (1024 + 2048)),
        (FIXED, False, None),
        ("recipe=demo", True, 1024),
    ],
)
def test_a_teachers_token_budget(overrides, streams_without_logits, tokens):
    config = config_with("algorithm=opd", *overrides.split())
    assert token_budget(teachers_of(config)[0], config.actor_rollout_ref, streams_without_logits) == tokens
