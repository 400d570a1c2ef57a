"""Each FSDP recipe takes a step, with tiny models and sizes swapped in."""

import math

import pytest

from tests.rewards.test_math import ENDLESS
from tests.support.runs import ACTOR, ROLLOUT, SUPPORT
from tests.support.tiny_models import save_prompts
from verl_opd.paths import CONFIGS

pytestmark = pytest.mark.e2e
RECIPES = [path.stem for path in sorted((CONFIGS / "recipe").glob("*.yaml")) if "megatron" not in path.stem]
RECIPES.remove("sdpo")  # it needs right answers, and has a test of its own


@pytest.mark.parametrize(
    "recipe", [name if name == "demo" else pytest.param(name, marks=pytest.mark.slow) for name in RECIPES]
)
def test_a_step(train, tiny, tmp_path, recipe):
    answers = [{"ground_truth": "1"}] * 8
    columns = {"data_source": ["aime24"] * 8, "reward_model": answers, "response": tiny.prompts}
    data = save_prompts(tmp_path / "data.parquet", tiny.prompts, **columns)
    overrides = [f"recipe={recipe}", f"data.train_files={data}", f"data.val_files={data}", f"{ROLLOUT}.val_kwargs.n=2"]
    overrides += ["trainer.nnodes=1", "trainer.n_gpus_per_node=1", "trainer.val_before_train=true"]
    updates = 8 if recipe.startswith("dr_grpo") else 1
    if updates > 1:  # no tiny model is ever right, and an update with no gradient is skipped
        overrides.append(f"{ACTOR}.entropy_coeff=0.01")
    run = train(*overrides, f"{ACTOR}.ppo_mini_batch_size={8 // updates}", "data.max_prompt_length=64")
    assert run.curve("training/gradient_steps") == [updates] and math.isfinite(run.curve("actor/grad_norm")[0])
    assert len(run.curve(f"val-core/aime24/{'reward' if 'openenv' in recipe else 'acc'}/mean@2")) == 2
    assert (run.folder / "global_step_1" / "actor" / "huggingface" / "model.safetensors").exists()
    if recipe.startswith("demo"):
        assert "TaskRunner" not in run.log and len(run.log.splitlines()) < 70
        assert all(text in run.log for text in ("before (score", "at step 0", "The student is saved in", "1/1"))
        assert (run.folder / "report.html").exists()


@pytest.mark.slow
def test_the_math_reward_and_its_time_limit_in_verls_reward_workers(train, tiny, tmp_path):
    answers = [{"answer": f"<answer>{answer}</answer>"} for answer in ["1+1"] * 5 + ["3", ENDLESS, ENDLESS]]
    columns = {"data_source": ["sums"] * 8, "reward_model": [{"ground_truth": "2"}] * 8, "extra_info": answers}
    data = save_prompts(tmp_path / "data.parquet", tiny.prompts, **columns)
    reward = "reward.custom_reward_function"
    scorer = (f"{reward}.path={SUPPORT}/run_extras.py", f"{reward}.name=math_of_the_row")
    run = train("algorithm=dr_grpo", f"data.train_files={data}", f"{ROLLOUT}.n=2", *scorer)
    assert run.curve("critic/score/mean") == [5 / 8] and run.curve("training/rollout_failures") == [0]
