"""Megatron and FSDP1 through scripts/simulate.py in fp32, against plain transformers."""

import pytest

from tests.support import reference
from tests.support.run_extras import low_words
from tests.support.runs import ACTOR, GREEDY, LOSS, ROLLOUT, SUPPORT, TEACHER
from tests.support.tiny_models import QWEN_WORDS, load_model, make_tokenizer, save_model, save_moe_model

pytestmark = pytest.mark.e2e

MEGATRON = ("model_engine=megatron", "trainer.n_gpus_per_node=2")
PIPELINE = f"{ACTOR}.megatron.pipeline_model_parallel_size=2"
LAYOUTS = {
    "tp": (f"{ACTOR}.megatron.tensor_model_parallel_size=2",),
    "pp": (PIPELINE,),
    "vpp": (PIPELINE, f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size=2"),
    "cp": (f"{ACTOR}.megatron.context_parallel_size=2",),
}
ALGORITHMS = {
    "opd": ("algorithm=opd",),
    "opd_grpo": (
        "algorithm=opd_grpo",
        f"{ROLLOUT}.n=3",
        f"reward.custom_reward_function.path={SUPPORT}/run_extras.py",
        "reward.custom_reward_function.name=low_words",
    ),
}


def models(student, teacher):
    return f"actor_rollout_ref.model.path={student}", f"{TEACHER}.model_path={teacher}"


def assert_first_step(run, student, teacher, algorithm="opd", tail="sampled", **options):
    student, teacher, episodes = load_model(student), load_model(teacher), run.first_episodes
    assert len({tuple(episode.prompt) for episode in episodes}) == 8
    if algorithm == "opd":
        right = reference.distillation_step(student, teacher, episodes, tail=tail, **options)
    else:
        texts = make_tokenizer().batch_decode([episode.response for episode in episodes], skip_special_tokens=True)
        rewards = [low_words(text) for text in texts]
        assert len(set(rewards)) > 2
        right = reference.advantage_step(student, teacher, episodes, rewards)
    got = run.curve("actor/loss")[0], run.curve("actor/grad_norm")[0]
    print("relative errors:", *(f"{abs(one / other - 1):.1e}" for one, other in zip(got, right, strict=True)))
    assert got == pytest.approx(right, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("student", ["deep_student", "deep_tied"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_first_step_on_megatron(train, tiny, layout, student, algorithm):
    pair = getattr(tiny, student), tiny.deep_teacher
    run = train(
        *ALGORITHMS[algorithm], *MEGATRON, *LAYOUTS[layout], *models(*pair), "trainer.save_freq=-1", simulate=[]
    )
    assert_first_step(run, *pair, algorithm)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_full_vocabulary_on_megatron(train, tiny, layout):
    pair, full = (tiny.deep_tied, tiny.deep_teacher), f"{LOSS}.support=full"
    run = train("algorithm=opd", full, *MEGATRON, *LAYOUTS[layout], *models(*pair), "trainer.save_freq=-1", simulate=[])
    assert_first_step(run, *pair, support="full")


@pytest.mark.slow
def test_first_step_of_a_mixture_of_experts(train, tmp_path):
    pair = save_moe_model(tmp_path / "moe", 1, words=QWEN_WORDS), save_model(tmp_path / "dense", 2, words=QWEN_WORDS)
    experts = f"{ACTOR}.megatron.expert_model_parallel_size=2"
    assert_first_step(train("algorithm=opd", *MEGATRON, experts, *models(*pair), simulate=[]), *pair)


@pytest.mark.slow
def test_first_step_on_fsdp1(train, tiny):
    run = train("algorithm=opd", f"{ACTOR}.strategy=fsdp", "trainer.n_gpus_per_node=2", simulate=[])
    assert_first_step(run, tiny.student, tiny.teacher)


@pytest.fixture(scope="module")
def megatron_run(train, tiny):
    overrides = ("algorithm=opd", *MEGATRON, *LAYOUTS["tp"], *models(tiny.tied_student, tiny.steady_teacher), GREEDY)
    overrides += (f"{ACTOR}.optim.lr=3e-3", "trainer.total_training_steps=6", "trainer.save_freq=3")
    overrides += (f"data.val_files={tiny.data}", "trainer.test_freq=6", "trainer.quiet=true")
    return overrides, train(*overrides, simulate=[])


def test_a_megatron_run_starts_right_and_learns(megatron_run, tiny):
    _, run = megatron_run
    assert_first_step(run, tiny.tied_student, tiny.steady_teacher, tail="bucket")  # it samples greedily
    losses = run.curve("actor/distillation/loss")
    assert len(losses) == 6 and losses[-1] < 0.6 * losses[0]


def test_a_megatron_run_leaves_the_trained_student_where_it_says(megatron_run, tiny):
    _, run = megatron_run
    folder = run.folder / "global_step_6" / "actor" / "model" / "huggingface"
    assert f"The student is saved in {folder}\n" in run.log
    student = load_model(folder)
    episodes = reference.greedy_episodes(student, tiny.prompts, 10, [student.config.eos_token_id])
    loss, _ = reference.distillation_step(student, load_model(tiny.steady_teacher), episodes)
    assert run.curve("val-aux/teacher_kl") == pytest.approx([loss], rel=1e-3)


@pytest.mark.slow
def test_a_megatron_run_resumes_to_the_unbroken_runs_loss(megatron_run, train):
    overrides, whole = megatron_run
    checkpoint = ("trainer.resume_mode=resume_path", f"trainer.resume_from_path={whole.folder / 'global_step_3'}")
    resumed = train(*overrides, *checkpoint, simulate=[])
    for metric in ("actor/distillation/loss", "actor/grad_norm"):
        assert resumed.curve(metric) == pytest.approx(whole.curve(metric)[3:], rel=1e-5)
