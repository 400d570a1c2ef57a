"""How an episode gets its reward, through verl's own reward managers, and what validation makes of the rewards."""

import asyncio
import math
from functools import partial
from types import SimpleNamespace

import pytest
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from tests.support.configs import config_with
from tests.support.runs import SUPPORT
from tests.support.tiny_models import make_tokenizer
from verl_opd.errors import UserError
from verl_opd.integration.generate.reward import Reward
from verl_opd.integration.rollout.openenv_loop import _Episode
from verl_opd.integration.rollout.reward_worker import RewardWorker
from verl_opd.integration.rollout.scoring import UNSCORED, EpisodeScorer, is_unscored, metrics_of_the_scored
from verl_opd.rewards.failures import RewardFailed
from verl_opd.teachers.writing import Written

FICKLE = (f"reward.custom_reward_function.path={SUPPORT}/run_extras.py", "reward.custom_reward_function.name=fickle")
MATH = "reward.custom_reward_function.path=pkg://verl_opd.rewards.math"


class Worker(AgentLoopWorker):
    def __init__(self, config):
        self.config, self.processor = config, None
        self.mm_processor_kwargs = {}
        remote = SimpleNamespace(remote=RewardWorker(config).compute_score)
        self.reward_loop_worker_handles = [SimpleNamespace(compute_score=remote)]


@pytest.fixture
def score(tiny):
    async def scored(*overrides, trains=True, own=None, **row):
        config = config_with(
            "algorithm=opd", "hardware=cpu", f"actor_rollout_ref.model.path={tiny.student}", *overrides
        )
        output = AgentLoopOutput(prompt_ids=[5], response_ids=[6], response_mask=[1], reward_score=own, metrics={})
        await EpisodeScorer(Worker(config), trains).score([output], {"agent_name": "mine", "extra_info": {}} | row)
        return output

    return lambda *overrides, **options: asyncio.run(scored(*overrides, **options))


@pytest.mark.parametrize("manager", ["naive", "dapo", "rate_limited"])
@pytest.mark.parametrize(
    ("fault", "said"),
    [("nan", "returned nan"), ("none", "returned None"), ("raise", "raised KeyError"), ("hang", "took more than")],
)
def test_a_failed_reward_names_its_function_under_each_manager(score, manager, fault, said):
    overrides = (*FICKLE, f"reward.reward_manager.name={manager}", "trainer.max_reward_seconds=0.5")
    with pytest.raises(RewardFailed, match=f"^The reward function fickle of .*run_extras.py.* {said}"):
        score(*overrides, extra_info={"fault": fault})


@pytest.mark.parametrize("manager", ["naive", "dapo", "rate_limited"])
def test_the_math_reward_knows_of_a_thought_that_the_prompt_opens_and_special_tokens_close(tmp_path, tiny, manager):
    tokenizer = make_tokenizer(words=["Hm", "<answer>12</answer>", "<answer>15</answer>"])
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    model = (f"actor_rollout_ref.model.path={tiny.student}", f"actor_rollout_ref.model.tokenizer_path={tmp_path}")
    config = config_with("algorithm=opd", "hardware=cpu", *model, MATH, f"reward.reward_manager.name={manager}")

    async def scored(prompt, response):
        prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(response)
        output = AgentLoopOutput(prompt_ids=prompt_ids, response_ids=ids, response_mask=[1] * len(ids), metrics={})
        await EpisodeScorer(Worker(config), True).score([output], {"reward_model": {"ground_truth": "15"}})
        assert output.extra_fields.keys() == {"reward_extra_info"}  # these are stored with the row
        return output.reward_score

    assert asyncio.run(scored("Hm [THINK]", "<answer>12</answer> [/THINK] <answer>15</answer> <end>")) == 1
    assert asyncio.run(scored("Hm [THINK]", "<answer>15</answer> Hm")) == 0
    assert asyncio.run(scored("Hm", "<answer>15</answer> Hm")) == 1


def test_generate_grades_what_follows_the_thought():
    reward = Reward(config_with("algorithm=opd", "hardware=cpu", MATH))
    row = SimpleNamespace(number=1, values={"reward_model": {"ground_truth": "15"}})
    texts = ["<think><answer>12</answer></think><answer>15</answer>", "<think><answer>15</answer>"]
    assert [reward.score(row, Written(text, True)) for text in texts] == [1, 0]


def test_an_agent_loops_own_reward_is_checked_too(score):
    assert score(own=0.5).reward_score == 0.5
    with pytest.raises(RewardFailed, match="The agent loop mine returned inf"):
        score(own=math.inf)
    with pytest.raises(RewardFailed, match="The agent loop mine returned no reward"):
        score("reward.num_workers=0")


def test_a_prompt_that_nothing_scores_fails_only_if_its_reward_is_needed(score):
    unknown = {"data_source": "chat", "reward_model": {"ground_truth": "1"}}
    assert is_unscored(score(trains=False).extra_fields) and is_unscored(score(trains=False, **unknown).extra_fields)
    assert not is_unscored(score(*FICKLE, trains=False).extra_fields)
    with pytest.raises(RewardFailed, match="default_compute_score raised NotImplementedError"):
        score(**unknown)


@pytest.mark.parametrize(
    ("rewards", "is_done", "total"),
    [
        ([None, 0.5, 0.25], True, 0.75),
        ([None, None], False, 0.0),  # cut short before its reward
        ([None, None], True, None),
        ([0.5, None], True, math.nan),
        ([math.inf, 1.0], True, math.inf),
    ],
)
def test_an_environments_missing_reward_is_not_taken_for_0(rewards, is_done, total):
    assert _Episode([], rewards=rewards, is_done=is_done).reward == pytest.approx(total, nan_ok=True)


def test_generate_gives_a_failed_row_no_score_until_too_many_have_failed(capsys):
    config = config_with("algorithm=opd", "hardware=cpu", *FICKLE, "trainer.max_reward_seconds=0.5")
    score = Reward(config).with_failures_counted(answers=30)

    def scored(fault):
        return score(SimpleNamespace(number=7, values={"extra_info": {"fault": fault}}), Written("w1 w50", True))

    assert [scored(fault) for fault in ("nan", "", "hang", "none")] == [None, 0.5, None, None]
    assert "row 7 of data.train_files. The reward function fickle" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"Of 30 answers, 4 got no reward.*max_failed_share=0.1.*raised KeyError"):
        scored("raise")


def validation_metrics(sources, uids, values, expected):
    verls = partial(PPOTrainer._val_metrics_update, None)
    return metrics_of_the_scored(verls, sources, uids, values, [2] * len(uids), expected_acc_counts=expected)


def test_only_scored_rows_count_and_a_source_without_any_has_no_metric():
    sources, uids = ["sums", "sums", "sums", "chat"], list("abcd")
    values = {"reward": [1, 0, 0, 0], "acc": [1, 0, None, None], UNSCORED: [None, None, 1, 1]}
    metrics = validation_metrics(sources, uids, values, dict.fromkeys(zip(sources, uids, strict=True), 1))
    assert {name: value for name, value in metrics.items() if "core" in name} == {"val-core/sums/acc/mean@1": 0.5}
    assert not [name for name in metrics if "chat" in name or UNSCORED in name]


def test_a_prompt_with_a_failed_answer_scores_the_mean_of_its_others_under_the_same_names():
    """Of 3 answers, a's last has no reward, b's last failed in rollout, and all of c's did."""
    values = {"reward": [1, 0, 0, 1, 1], "acc": [1, 0, None, 1, 1], "pred": ["4", "5", None, "4", "4"]}
    expected = {("sums", uid): 3 for uid in "abc"}
    metrics = validation_metrics(
        ["sums"] * 5, list("aaabb"), values | {UNSCORED: [None, None, 1, None, None]}, expected
    )
    assert metrics["val-core/sums/acc/mean@3"] == metrics["val-aux/sums/reward/mean@3"] == 0.75
    assert "val-core/sums/acc/maj@3/mean" in metrics and not [name for name in metrics if "mean@2" in name]
