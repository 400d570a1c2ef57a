"""A script for stock verl's distillation, with and without `algorithm=opd`. test_stock_equivalence has all modes."""

import pytest

from tests.support.runs import ACTOR, LOSS, ROLLOUT, SUPPORT
from tests.support.tiny_models import save_prompts

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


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


def test_adding_the_preset_changes_no_number(train, script):
    script = (*script, f"{LOSS}.loss_mode=k3", f"{LOSS}.distillation_loss_coef=0.5")  # with rewards, by verl's default
    stock, ours = train(*script), train("algorithm=opd", *script)
    assert (stock.first_gradient - ours.first_gradient).norm() < 1e-5 * stock.first_gradient.norm()
    logged = float(stock.log.split("actor/distillation/loss:")[1].split()[0].removeprefix("np.float64(").rstrip(")"))
    assert ours.first_step[0] == pytest.approx(logged, rel=1e-5)
    assert "verl-opd" not in stock.log and not stock.steps
