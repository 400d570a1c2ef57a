"""A script for stock verl's distillation, with and without `algorithm=opd`, and with verl patched."""

import subprocess
import sys

import pytest

from tests.support.runs import ACTOR, LOSS, ROLLOUT, SUPPORT
from tests.support.tiny_models import save_prompts

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
MODES = {
    "k1": (f"{LOSS}.use_policy_gradient=true", f"{LOSS}.use_task_rewards=false"),
    "k2": (f"{LOSS}.use_task_rewards=false", f"{LOSS}.loss_max_clamp=10"),
    "k3": (f"{LOSS}.distillation_loss_coef=0.5",),  # with rewards, by verl's default
    "forward_kl_topk": (f"{LOSS}.use_task_rewards=false",),
}


@pytest.fixture
def script(tiny, tmp_path):
    data = save_prompts(
        tmp_path / "data.parquet", tiny.prompts, data_source=["any"] * 8, reward_model=[{"ground_truth": ""}] * 8
    )
    return (
        *(f"data.{split}_files={data}" for split in ("train", "val")),
        f"reward.custom_reward_function.path={SUPPORT}/run_extras.py",
        "reward.custom_reward_function.name=low_words",
        "algorithm.adv_estimator=grpo",
        "distillation.enabled=true",
        "distillation.nnodes=1",
        f"{ROLLOUT}.n=2",
        f"{ACTOR}.ppo_mini_batch_size=8",
        "trainer.logger=[console]",
        "+actor_rollout_ref.model.override_config.pad_token_id=null",  # or stock freezes that token's embedding
    )


def assert_same_gradient(first, second):
    assert (first.first_gradient - second.first_gradient).norm() < 1e-5 * first.first_gradient.norm()


@pytest.mark.parametrize("mode", MODES)
def test_adding_the_preset_changes_no_number(train, script, mode):
    script = (*script, f"{LOSS}.loss_mode={mode}", *MODES[mode])
    stock, ours = train(*script), train("algorithm=opd", *script)
    assert_same_gradient(stock, ours)
    logged = float(stock.log.split("actor/distillation/loss:")[1].split()[0].removeprefix("np.float64(").rstrip(")"))
    assert ours.first_step[0] == pytest.approx(logged, rel=1e-5)
    assert "verl-opd" not in stock.log and not stock.steps


def test_the_patches_change_no_number(train, script, tmp_path):
    subprocess.run(
        [sys.executable, SUPPORT.parents[1] / "scripts" / "check_patches.py", "--apply-all", tmp_path], check=True
    )
    script = ("algorithm=opd", *script, "algorithm.adv_estimator=opd_grpo", f"{ACTOR}.policy_loss.loss_mode=geo_mean")
    script += (
        "algorithm.rollout_correction.rollout_is=token",
        f"{ROLLOUT}.top_k=40",
        f"{ACTOR}.ppo_max_token_len_per_gpu=42",
    )
    patched = train(*script, env={"PYTHONPATH": f"{tmp_path}:{SUPPORT}"})
    assert f"{tmp_path}/verl/" in patched.log
    assert_same_gradient(train(*script), patched)
