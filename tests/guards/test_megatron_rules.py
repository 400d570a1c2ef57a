"""What the guards refuse, accept and believe on Megatron. tests/integration runs the accepted layouts."""

import importlib.util

import pytest

from tests.support.runs import ACTOR, TEACHER
from verl_opd.config.guards.findings import Refused

MODEL, LAYOUT = "actor_rollout_ref.model", f"{ACTOR}.megatron"
OWN, REFS = f"{LAYOUT}.override_transformer_config", "actor_rollout_ref.ref.megatron.override_transformer_config"
TP, PP, CP, EP = (
    f"{LAYOUT}.{kind}_parallel_size=2" for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
)
VPP = f"{PP} {LAYOUT}.virtual_pipeline_model_parallel_size=2"
LAST, BSHD = "num_layers_in_last_pipeline_stage", f"{MODEL}.use_remove_padding=false"
DEEP_TEACHER, MOE = f"{TEACHER}.model_path={{deep}}", f"{MODEL}.path={{moe_student}}"

REFUSED = {
    f"{LAYOUT}.tensor_model_parallel_size=4": "4 does not divide its 2 heads",
    f"{TP} {TEACHER}.model_path={{three_kv_heads}}": "too, but 2 does not divide its 3 KV heads",
    f"{TP} {TEACHER}.model_path={{odd_vocabulary}} {LAYOUT}.vanilla_mbridge=true": "its 97 token ids",
    f"{TP} {MODEL}.path={{odd_vocabulary}}": f"cannot divide {MODEL}.path: 2 does not divide its 97 token ids",
    EP: "needs a student with experts",
    f"{MOE} {LAYOUT}.expert_model_parallel_size=8": "8 does not divide its 4 experts",
    VPP: "4 does not divide its 2 layers",
    f"{PP} {DEEP_TEACHER}": f"its 3 layers, and {REFS} has no uneven split",
    f"{PP} {DEEP_TEACHER} +{OWN}.{LAST}=1": f"its 3 layers, and {REFS} has no uneven split",
    f"{PP} {DEEP_TEACHER} +{REFS}.{LAST}=3": "its stages do not add up to 3 layers",
    f"{PP} {DEEP_TEACHER} +{REFS}.{LAST}=2 {ACTOR}.use_kl_loss=true": "also splits the reference model",
    f"{LAYOUT}.use_distributed_optimizer=false": "use_distributed_optimizer=false crashes verl",
    f"{LAYOUT}.use_mbridge=false": "no way to load a model",
    f"{LAYOUT}.vanilla_mbridge=true {MODEL}.lora.rank=4": "needs Megatron-Bridge",
    f"{BSHD} {CP} {MODEL}.path={{qwen3_5}}": f"Set {MODEL}.use_remove_padding=true",
    f"{BSHD} +{OWN}.calculate_per_token_loss=true": f"Set {MODEL}.use_remove_padding=true",
    f"+{MODEL}.override_config.rope_theta=5": "rope_theta does not reach Megatron",
    f"{ACTOR}.optim.lr_warmup_steps=1": "must be shorter than Megatron's whole schedule",
}
ACCEPTED = [
    f"{ACTOR}.optim.lr_warmup_steps=1 {ACTOR}.optim.lr_decay_steps=2",
    f"{MOE} {EP}",
    f"{PP} {DEEP_TEACHER} +{REFS}.{LAST}=1",
    f"{PP} {DEEP_TEACHER} +{REFS}.account_for_loss_in_pipeline_split=true",
    f"{PP} {DEEP_TEACHER} {TEACHER}.placement=pool",
    f"{VPP} {MODEL}.path={{deep_tied}} {TEACHER}.model_path={{deep_teacher}}",
    f"{BSHD} {CP}",
    f"{TP} {TEACHER}.model_path={{odd_vocabulary}}",
    f"{MODEL}.lora.rank=4",
]


@pytest.fixture
def check(guard):
    # verl's own check of a LoRA rank imports vLLM.
    engines = ("model_engine=megatron", "actor_rollout_ref.rollout.name=sglang")
    return lambda overrides: guard(*engines, *overrides.split(), hardware=None, launching=False)


@pytest.mark.parametrize("mistake", REFUSED)
def test_a_mistake_is_refused_by_name(check, mistake):
    with pytest.raises(Refused) as refused:
        check(mistake)
    assert REFUSED[mistake] in str(refused.value)


@pytest.mark.parametrize("overrides", ACCEPTED)
def test_a_layout_that_works_is_accepted(check, overrides):
    assert "megatron on 8 GPUs" in check(overrides).plan


@pytest.mark.parametrize(("vanilla", "bridge"), [("false", "megatron.bridge"), ("true", "mbridge")])
def test_a_missing_bridge_stops_a_launch_and_not_a_check(guard, check, monkeypatch, vanilla, bridge):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == bridge else find(name, *rest))
    message, choice = f"through {bridge}, which is not installed", f"{LAYOUT}.vanilla_mbridge={vanilla}"
    assert message in check(choice).plan
    with pytest.raises(Refused, match=message):
        guard("model_engine=megatron", choice, hardware=None)


@pytest.mark.parametrize(
    ("overrides", "old_pass"),
    [
        (f"{MODEL}.path={{dropout}}", "skipped"),
        (f"{MODEL}.path={{dropout}} +{OWN}.attention_dropout=0.1", "runs"),
        (f"{MODEL}.path={{dropout}} +{OWN}.attention_dropout=0.0", "skipped"),
        (f"{MODEL}.path={{dropout}} +{MODEL}.override_config.attention_dropout=0.0", "skipped"),
        (f"+{MODEL}.override_config.attention_dropout=0.0 +{OWN}.attention_dropout=0.1", "runs"),
        (f"+{OWN}.hidden_dropout=0.1", "runs"),
        (f"{MODEL}.lora.rank=4 {MODEL}.lora.dropout=0.1", "runs"),
        (f"{MODEL}.lora.dropout=0.1", "skipped"),
    ],
)
def test_the_old_pass_follows_the_engines_dropout(check, overrides, old_pass):
    assert f"old pass   {old_pass}" in check(f"algorithm=opd_pg {overrides}").plan


def test_betas_give_way_to_megatrons_own_keys(check):
    config = check(f"{ACTOR}.optim.betas=[0.8,0.95] +{ACTOR}.optim.override_optimizer_config.adam_beta1=0.7").config
    assert config.actor_rollout_ref.actor.optim.override_optimizer_config == {"adam_beta1": 0.7, "adam_beta2": 0.95}


def test_an_override_that_the_bridge_does_not_read_is_pointed_out(check):
    assert "output_router_logits does not reach" in check(f"+{MODEL}.override_config.output_router_logits=false").plan


def test_the_students_vocabulary_is_not_padded(guard):
    layout = ("model_engine=megatron", "trainer.n_gpus_per_node=2", f"{ACTOR}.megatron.tensor_model_parallel_size=2")
    with pytest.raises(Refused, match="should_pad_vocab adds rows to the student's 96 ids"):
        guard(*layout, f"+{ACTOR}.megatron.override_transformer_config.should_pad_vocab=true", hardware=None)
