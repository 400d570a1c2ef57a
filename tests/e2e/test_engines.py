"""Megatron through scripts/simulate.py in fp32, against plain transformers."""

import pytest

from tests.support import reference
from tests.support.exports import assert_exports
from tests.support.runs import ACTOR, GREEDY, TEACHER
from tests.support.tiny_models import CHAT_STOP, load_model

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def run(train, tiny):
    return train(
        *("algorithm=opd", "model_engine=megatron", "trainer.n_gpus_per_node=2", GREEDY),
        f"{ACTOR}.megatron.tensor_model_parallel_size=2",
        *(f"actor_rollout_ref.model.path={tiny.tied_student}", f"{TEACHER}.model_path={tiny.steady_teacher}"),
        *(f"{ACTOR}.optim.lr=3e-3", "trainer.total_training_steps=6"),
        *(f"data.val_files={tiny.data}", "trainer.test_freq=6", "trainer.quiet=true"),
        simulate=[],
    )


def test_a_megatron_run_starts_right_and_learns(run, tiny):
    episodes = run.first_episodes
    assert len({tuple(episode.prompt) for episode in episodes}) == 8
    right = reference.distillation_step(load_model(tiny.tied_student), load_model(tiny.steady_teacher), episodes)
    got = run.curve("actor/loss")[0], run.curve("actor/grad_norm")[0]
    print("relative errors:", *(f"{abs(one / other - 1):.1e}" for one, other in zip(got, right, strict=True)))
    assert got == pytest.approx(right, rel=1e-4)
    losses = run.curve("actor/distillation/loss")
    assert len(losses) == 6 and losses[-1] < 0.6 * losses[0]


def test_a_megatron_run_leaves_the_trained_student_where_it_says(run, tiny):
    folder = run.folder / "global_step_6" / "actor" / "model" / "huggingface"
    assert f"The student is saved in {folder}\n" in run.log
    student = load_model(folder)
    episodes = reference.greedy_episodes(student, tiny.prompts, 10, [student.config.eos_token_id])
    loss, _ = reference.distillation_step(student, load_model(tiny.steady_teacher), episodes)
    assert run.curve("val-aux/teacher_kl") == pytest.approx([loss], rel=1e-3)


def test_a_megatron_run_is_exported(run, tiny, tmp_path):
    trained = load_model(run.folder / "global_step_6" / "actor" / "model" / "huggingface")
    card = assert_exports(run, tmp_path, trained, load_model(tiny.tied_student), tiny.prompts, [CHAT_STOP])
    assert "model_engine=megatron" in card and "megatron.tensor_model_parallel_size=2" in card
    assert trained.get_input_embeddings().padding_idx is None


def test_prompts_without_answers_get_no_reward_metric(run):
    step = run.steps[6]
    assert not [name for name in step.metrics if "/reward/" in name or name.startswith(("critic/score", "critic/rew"))]
    assert {sample.reward for sample in step.samples} == {None}
