"""What we have never run is refused by name, or named in the plan."""

import pytest

from tests.support.configs import config_with
from tests.support.runs import ACTOR, ROLLOUT, TEACHER
from verl_opd.config.guards import apply_guards, guard_evaluation, guard_generation
from verl_opd.config.guards.findings import Refused

MEGATRON = "model_engine=megatron"


def untested(guarded):
    return [line.split(None, 1)[1] for line in guarded.plan.splitlines() if line.startswith("  untested ")]


@pytest.mark.parametrize("engine", ["veomni", "torchtitan"])
def test_another_engine_is_refused_by_every_command(inspector, engine):
    config = config_with("algorithm=opd", f"model_engine={engine}")
    for command in (lambda *given: apply_guards(*given, launching=False), guard_evaluation, guard_generation):
        with pytest.raises(Refused, match=f"model_engine={engine} is not supported.* Set model_engine=dp"):
            command(config, inspector)


def test_a_reference_on_another_engine_is_refused(inspector):
    config = config_with("algorithm=opd")
    config.actor_rollout_ref.ref = config_with("algorithm=opd", MEGATRON).actor_rollout_ref.ref
    with pytest.raises(Refused, match=r"actor_rollout_ref\.ref has another engine"):
        apply_guards(config, inspector, launching=False)


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (f"{ROLLOUT}.name=trtllm", f"{ROLLOUT}.name=vllm"),
        (f"{TEACHER}.placement=pool {TEACHER}.inference.name=trtllm", f"{TEACHER}.inference.name=vllm"),
        (f"{ACTOR}.qat.enable=true", f"{ACTOR}.qat.enable=false"),
        (f"{ACTOR}.fsdp_config.qat.enable=true", f"{ACTOR}.fsdp_config.qat.enable=false"),
        (f"{MEGATRON} {ACTOR}.megatron.qat.enable=true", f"{ACTOR}.megatron.qat.enable=false"),
    ],
)
def test_what_cannot_be_right_is_refused(guard, overrides, remedy):
    with pytest.raises(Refused, match=f"is not supported.* Set {remedy}"):
        guard(*overrides.split(), hardware=None, launching=False)


def test_the_plan_names_what_is_untested_and_whether_selftest_would_tell(guard):
    assert untested(guard(hardware=None, launching=False)) == []
    told = [
        "trainer.device=npu",
        f"{ROLLOUT}.name=sglang",
        f"{ROLLOUT}.checkpoint_engine.backend=nixl",
        f"{ACTOR}.fsdp_config.dtype=float16",
    ]
    guarded = guard(*told, f"{ROLLOUT}.quantization=fp8", hardware=None, launching=False)
    assert untested(guarded) == [
        f"verl-opd has never run with {', '.join(told)}. `verl-opd selftest` with the same overrides tries that.",
        f"verl-opd has never run with {ROLLOUT}.quantization=fp8. Watch the first steps.",
    ]


def test_the_plan_names_megatrons_untested_settings(guard):
    sizes = [f"{ACTOR}.megatron.{name}_model_parallel_size=2" for name in ("tensor", "pipeline")]
    fp8 = f"{ACTOR}.megatron.override_transformer_config.fp8=e4m3"
    together, rounded = untested(guard(MEGATRON, *sizes, f"+{fp8}", hardware=None, launching=False))
    assert " together with ".join(sizes) in together and fp8 in rounded
