"""The engine settings that a teacher in the trainer is built with."""

import pytest

from tests.support.configs import config_with
from tests.support.runs import ACTOR, TEACHER
from verl_opd.integration.local_teachers import engine_config_of
from verl_opd.settings.teachers import teachers_of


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


def test_only_a_moving_average_keeps_fp32_weights():
    assert engine().model_dtype == "bf16"
    assert engine(f"{TEACHER}.placement=self", f"{TEACHER}.ema=0.1").model_dtype == "fp32"
