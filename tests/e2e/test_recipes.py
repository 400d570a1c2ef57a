"""A recipe of each kind takes a step, with tiny models and sizes. tests/integration/test_recipes.py has them all."""

import math

import pytest

from tests.rewards.test_math import ENDLESS
from tests.support.runs import ACTOR, ROLLOUT, SUPPORT
from tests.support.tiny_models import save_prompts

pytestmark = pytest.mark.e2e


@pytest.fixture
def take_a_step(train, tiny, tmp_path):
    def take(recipe, *overrides, updates=1, score="acc", **columns):
        columns |= {"data_source": ["aime24"] * 8, "reward_model": [{"ground_truth": "2"}] * 8}
        data = save_prompts(tmp_path / "data.parquet", tiny.prompts, **columns)
        run = train(
            *(f"recipe={recipe}", f"data.train_files={data}", f"data.val_files={data}", f"{ROLLOUT}.val_kwargs.n=2"),
            *("trainer.nnodes=1", "trainer.n_gpus_per_node=1", "trainer.val_before_train=true"),
            *(f"{ACTOR}.ppo_mini_batch_size={8 // updates}", "data.max_prompt_length=64", *overrides),
        )
        assert run.curve("training/gradient_steps") == [updates] and math.isfinite(run.curve("actor/grad_norm")[0])
        assert len(run.curve(f"val-core/aime24/{score}/mean@2")) == 2
        assert (run.folder / "global_step_1" / "actor" / "huggingface" / "model.safetensors").exists()
        return run

    return take


@pytest.mark.parametrize(
    ("recipe", "score"), [("demo", "acc"), pytest.param("demo_openenv", "reward", marks=pytest.mark.slow)]
)
def test_a_demo_takes_a_step_and_says_little(take_a_step, recipe, score):
    run = take_a_step(recipe, f"{ACTOR}.ppo_epochs=1", score=score)
    assert "TaskRunner" not in run.log and len(run.log.splitlines()) < 70
    assert all(text in run.log for text in ("before (score", "at step 0", "The student is saved in", "1/1"))
    assert (run.folder / "report.html").exists()


@pytest.mark.slow
def test_dr_grpo_takes_a_step_with_the_math_reward_and_its_time_limit(take_a_step):
    answers = [{"answer": f"\\boxed{{{answer}}}"} for answer in ["1+1"] * 5 + ["3", ENDLESS, ENDLESS]]
    reward = "reward.custom_reward_function"
    scorer = (f"{reward}.path={SUPPORT}/run_extras.py", f"{reward}.name=math_of_the_row", f"{ROLLOUT}.n=2")
    scorer += (f"{reward}.reward_kwargs.zero_if_truncated=false",)  # a tiny model seldom stops
    entropy = f"{ACTOR}.entropy_coeff=0.01"  # each group's rewards are equal, and an update with no gradient is skipped
    run = take_a_step("dr_grpo_math_1p5b", *scorer, entropy, updates=8, extra_info=answers)
    assert run.curve("critic/score/mean") == [5 / 8] and run.curve("training/rollout_failures") == [0]
