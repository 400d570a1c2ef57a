"""When a head builds its logits on Megatron, and when the Triton kernels can be demanded."""

import pytest

from tests.support.runs import ACTOR, LOSS
from verl_opd.config.guards import head_rules
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of

MODEL = "actor_rollout_ref.model"
LORA, OVERRIDES = f"{MODEL}.lora.rank=4 {MODEL}.lora.target_modules", f"+{ACTOR}.megatron.override_transformer_config"
# Why the student builds its logits, and whether its teacher does too.
ON_MEGATRON = {
    f"{LOSS}.support=full {LOSS}.logit_free=true": (None, False),
    f"{LORA}=[linear_qkv] {LOSS}.support=student_topk": (None, False),
    f"{LORA}=[] {MODEL}.lora.exclude_modules=[output_layer]": (None, False),
    f"{LORA}=[]": ("LoRA is on its head", False),
    f"{LORA}=[linear_qkv,'*_layer']": ("LoRA is on its head", False),
    f"{MODEL}.mtp.enable=true {LOSS}.support=full": ("multi-token prediction", False),
    f"{OVERRIDES}.defer_embedding_wgrad_compute=true": ("defer_embedding_wgrad_compute is set", False),
    f"{OVERRIDES}.use_mup=true": ("use_mup is set", True),
    f"{MODEL}.path={{capped}}": ("it changes the logits after the head", False),
}


@pytest.mark.parametrize("overrides", ON_MEGATRON)
def test_the_plan_says_which_heads_build_their_logits_on_megatron(guard, overrides):
    run = guard("model_engine=megatron", f"{MODEL}.lora.merge=true", *overrides.split(), hardware=None, launching=False)
    why, teacher_too = ON_MEGATRON[overrides]
    assert (f"GPUs; builds its logits, since {why}" if why else "GPUs; logit-free") in run.plan
    assert bool(spec_of(run.config).teacher_models[0].logit_free_blocker) == teacher_too


def test_triton_must_be_installed_where_the_run_is_launched(guard, monkeypatch):
    monkeypatch.setattr(head_rules, "has_triton", lambda: False)
    checked = guard(f"{LOSS}.head_kernel=triton", hardware=None, launching=False)
    assert "needs Triton" in checked.plan and spec_of(checked.config).head_kernel == "triton"
    with pytest.raises(Refused, match="needs Triton"):
        guard(f"{LOSS}.head_kernel=triton", hardware=None)
