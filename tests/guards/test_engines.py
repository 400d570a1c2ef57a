"""The settings that the inference engines are started with."""

import pytest

from tests.support import tiny_models as make
from tests.support.runs import ROLLOUT, TEACHER
from verl_opd.config.guards.findings import Refused

POOL = f"{TEACHER}.placement=pool"
ON_GPUS = {"hardware": None, "launching": False}
LENGTHS = "data.max_prompt_length=32", "data.max_response_length=100"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder = make.save_model(tmp_path_factory.mktemp("long"), 1, max_position_embeddings=262_144)
    return f"actor_rollout_ref.model.path={folder}", f"{TEACHER}.model_path={folder}", *LENGTHS


def contexts(guarded):
    config = guarded.config
    teacher = config.distillation.teacher_models.teacher_model
    return config.actor_rollout_ref.rollout.max_model_len, teacher.inference.max_model_len


@pytest.mark.parametrize(("engine", "context"), [("vllm", 133), ("sglang", 139)])
def test_engines_are_started_for_a_prompt_and_its_answer(guard, long, engine, context):
    guarded = guard(*long, POOL, f"{ROLLOUT}.name={engine}", **ON_GPUS)
    assert contexts(guarded) == (context, context)
    assert guarded.config.verl_opd.facts.teachers.teacher_model.most_tokens == 132
    assert guarded.asked.actor_rollout_ref.rollout.max_model_len is None  # so a later launch may change the lengths


def test_a_teachers_own_prompt_has_room_beyond_the_rows_that_were_tried(guard, long):
    students, teachers = contexts(guard(*long, POOL, "data.train_files={hinted}", f"{TEACHER}.prompt_key=hint"))
    assert students == 133 and 8192 + 2 * 300 + 100 < teachers < 10_000


def test_a_typed_context_stays_and_a_custom_loop_keeps_the_models(guard, long):
    typed = f"{ROLLOUT}.max_model_len=500", f"{TEACHER}.inference.max_model_len=600"
    assert contexts(guard(*long, POOL, *typed)) == (500, 600)
    assert contexts(guard(*long, POOL, f"{ROLLOUT}.agent.default_agent_loop=mine")) == (None, 262_144)


def test_a_context_never_exceeds_the_models(guard):
    lengths = "data.max_prompt_length=32", "data.max_response_length=8"
    assert contexts(guard("actor_rollout_ref.model.path={short}", *lengths, **ON_GPUS))[0] == 40


@pytest.mark.parametrize(
    "typed",
    [f"{ROLLOUT}.max_model_len={size}" for size in (32, 300_000)]
    + [f"{TEACHER}.inference.max_model_len={size}" for size in (132, 300_000)],
)
def test_a_typed_context_that_cannot_work_is_refused(guard, long, typed):
    with pytest.raises(Refused, match=f"Set {typed.split('=')[0]}=null"):
        guard(*long, POOL, typed, **ON_GPUS)


def test_vllm_is_not_left_to_cut_answers_at_the_positions_of_a_stretched_rope(guard, tmp_path):
    student = make.save_model(tmp_path, 1, max_position_embeddings=64, rope_parameters=YARN)
    launch = f"actor_rollout_ref.model.path={student}", *LENGTHS
    remedy = "+actor_rollout_ref.model.override_config.max_position_embeddings=256"
    with pytest.raises(Refused) as refused:
        guard(*launch, **ON_GPUS)
    assert remedy in str(refused.value) and contexts(guard(*launch, remedy, **ON_GPUS))[0] == 133


def test_transformers_serves_every_role_on_gpus_without_vllm(guard):
    apart = "trainer.v1.trainer_mode=separate_async", f"{ROLLOUT}.nnodes=1"
    guarded = guard(f"{ROLLOUT}.name=transformers", POOL, *apart, hardware=None, launching=False)
    rollout = guarded.config.actor_rollout_ref.rollout
    teacher = guarded.config.distillation.teacher_models.teacher_model
    assert (rollout.checkpoint_engine.backend, rollout.load_format, rollout.dtype) == ("ray_queue", "auto", "bfloat16")
    assert (teacher.inference.name, teacher.inference.tensor_model_parallel_size) == ("transformers", 1)
    assert "vllm" not in guarded.plan


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (f"{POOL} {TEACHER}.inference.tensor_model_parallel_size=2", "inference.tensor_model_parallel_size=1"),
        (f"{ROLLOUT}.pipeline_model_parallel_size=2", "pipeline_model_parallel_size=1"),
        (f"{ROLLOUT}.dtype=auto", "dtype=bfloat16"),
        (f"{ROLLOUT}.quantization=fp8", "quantization=null"),
        (f"{ROLLOUT}.checkpoint_engine.backend=delta_sharded", "backend=naive"),
        ("reward.reward_model.enable=true reward.reward_model.rollout.name=transformers", "rollout.name=vllm"),
    ],
)
def test_what_transformers_cannot_serve_is_refused_by_name(guard, overrides, remedy):
    with pytest.raises(Refused, match=remedy):
        guard(f"{ROLLOUT}.name=transformers", *overrides.split(), **ON_GPUS)
