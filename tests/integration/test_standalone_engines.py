"""The engines that `eval` and `generate` would start on GPUs, for models of real sizes."""

from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from tests.support.configs import config_with
from tests.support.runs import ROLLOUT, TEACHER
from verl_opd.config.guards import guard_generation
from verl_opd.config.guards.findings import Refused
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.integration.standalone.engines import engine_config

WIDTH = "tensor_model_parallel_size"
QWEN3_32B = {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600, "vocab_size": 151936}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 262_144}


@pytest.fixture
def engines(tiny):
    """The teacher has the shape of Qwen3-32B, and the student is tiny."""

    def rollouts(*overrides, stored=()):
        paths = f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}"
        launch = "recipe=nemo_qwen3_4b", *paths, f"data.train_files={tiny.data}", *stored, *overrides
        config, facts, _ = guard_generation(config_with(*launch), VerlInspector())
        files = facts.teacher_files["teacher_model"]
        files.hf_config = files.text_config = AutoConfig.for_model("qwen3", **QWEN3_32B)
        student, teacher = (engine_config(config, facts, each, 1024, overrides) for each in (None, *facts.teachers))
        return SimpleNamespace(student=student.actor_rollout_ref.rollout, teacher=teacher.actor_rollout_ref.rollout)

    return rollouts


def test_each_model_gets_the_width_of_its_own_shape_and_the_context_of_its_answers(engines):
    found = engines("trainer.gpu_memory_gb=80")
    assert (found.student[WIDTH], found.teacher[WIDTH], found.teacher.max_model_len) == (1, 2, 20_481)


def test_devices_that_make_no_whole_server_stay_unused(engines):
    found = engines("trainer.gpu_memory_gb=40", "trainer.n_gpus_per_node=6")
    assert (found.teacher[WIDTH], found.teacher.n_gpus_per_node, found.student.n_gpus_per_node) == (4, 4, 6)


def test_a_typed_width_holds_but_a_stored_one_only_for_the_student(engines):
    card, typed = "trainer.gpu_memory_gb=40", f"{ROLLOUT}.{WIDTH}=2"
    stored = engines(card, stored=[typed])
    assert (stored.student[WIDTH], stored.teacher[WIDTH], engines(card, typed).teacher[WIDTH]) == (2, 4, 2)


def test_a_pool_teachers_width_follows_from_its_own_share(engines):
    pool = "trainer.gpu_memory_gb=80", f"{TEACHER}.placement=pool", "distillation.n_gpus_per_node=8"
    assert engines(*pool).teacher[WIDTH] == 4 and engines(*pool, f"{TEACHER}.inference.{WIDTH}=2").teacher[WIDTH] == 2


def test_transformers_is_never_spread(engines):
    assert engines("trainer.gpu_memory_gb=80", f"{ROLLOUT}.name=transformers").teacher[WIDTH] == 1
    with pytest.raises(Refused, match="each server in one process"):
        engines(f"{ROLLOUT}.name=transformers", f"{ROLLOUT}.{WIDTH}=2")
