"""A reward that fails costs its own row, and nothing else."""

import math
import statistics
from collections import Counter

import pytest
from transformers import AutoTokenizer

from tests.support.given_data import save_answered
from tests.support.run_extras import low_words
from tests.support.runs import ACTOR, ROLLOUT, SUPPORT, TEACHER
from tests.support.tiny_models import make_prompts, prompt_ids, save_prompts

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

FICKLE = (f"reward.custom_reward_function.path={SUPPORT}/run_extras.py", "reward.custom_reward_function.name=fickle")
FOUR_BY_FOUR = ("algorithm=opd_grpo", "data.train_batch_size=4", f"{ROLLOUT}.n=4", "trainer.n_gpus_per_node=1")
FAULTS = ["nan", "none", "raise", "hang", "freeze"]


def with_faults(path, faults, prompts_for_each=4):
    """One answer to the first of each few prompts meets the fault."""
    rows = [fault * (place == 0) for fault in faults for place in range(prompts_for_each)]
    extra_info = [{"fault": fault, "once": f"{path.stem}_{row}"} for row, fault in enumerate(rows)]
    return save_prompts(path, make_prompts(len(rows)), extra_info=extra_info, data_source=["words"] * len(rows))


def reward_of(row, tiny):
    return low_words(AutoTokenizer.from_pretrained(tiny.student).decode(row.response, skip_special_tokens=True))


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    """Each step has another fault in one row of 16, and the first validation has NaN in one of 16."""
    folder = tmp_path_factory.mktemp("faults")
    data = f"data.train_files={with_faults(folder / 'train.parquet', FAULTS)}"
    validation = (f"data.val_files={with_faults(folder / 'val.parquet', ['nan'])}", f"{ROLLOUT}.val_kwargs.n=4")
    validation += (f"{ROLLOUT}.val_kwargs.temperature=1", f"{ROLLOUT}.val_kwargs.do_sample=true", "trainer.test_freq=1")
    keeping = ("trainer.save_freq=1", "trainer.keep_best.count=2", "trainer.keep_best.metric=val-core/words/acc/mean@4")
    more = ("trainer.total_training_steps=5", "trainer.max_reward_seconds=3", "trainer.quiet=true")
    return train(*FOUR_BY_FOUR, *FICKLE, data, *validation, *keeping, *more, f"{ACTOR}.optim.lr=1e-3")


def test_each_fault_is_counted_and_no_update_is_skipped(run):
    assert run.curve("training/reward_failures") == [1] * 5 and run.curve("training/rollout_failures") == [0] * 5
    assert run.curve("training/gradient_steps") == [1, 2, 3, 4, 5]
    assert all(math.isfinite(value) for step in run.steps.values() for value in step.metrics.values())
    run.assert_no_process_is_left()


def test_the_other_rows_train_and_the_failed_one_is_in_no_baseline(run, tiny):
    groups = {}
    for row in run.first_episodes:
        groups.setdefault(tuple(row.prompt), []).append((reward_of(row, tiny), sum(row.mask)))
    assert sorted(map(len, groups.values())) == [3, 4, 4, 4]
    advantages = []
    for group in groups.values():
        rewards = [reward for reward, _ in group]
        for reward, tokens in group:
            advantages += [(reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)] * tokens
    metrics = run.steps[1].metrics
    for name, statistic in (("mean", statistics.mean), ("max", max), ("min", min)):
        assert metrics[f"critic/advantages/{name}"] == pytest.approx(statistic(advantages), abs=1e-4)
    assert metrics["critic/score/mean"] == pytest.approx(sum(row[0] for rows in groups.values() for row in rows) / 15)


def test_the_best_checkpoints_are_kept(run):
    scores = dict(enumerate(run.curve("val-core/words/acc/mean@4"), 1))
    assert len(scores) == 5 and run.curve("val-aux/failures") == [1, 0, 0, 0, 0]
    kept = {int(path.name.rpartition("_")[2]) for path in run.folder.glob("global_step_*")}
    assert kept == {5, *sorted(scores, key=scores.get)[-2:]}


def test_a_quiet_run_names_the_function_and_repeats_its_workers_warnings_in_the_summary(run):
    summary = run.log.partition("The report is")[2]
    assert "Of 16 samples, 1 got no reward" in summary and "Of 16 validation samples, 1 got no reward" in summary
    assert f"The reward function fickle of {SUPPORT}/run_extras.py returned nan" in summary
    assert summary.count("A reward is about to meet") == 1 and run.log.count("A reward is about to meet") == 2


@pytest.fixture(scope="module")
def async_mixture(train, tmp_path_factory):
    """Half the answers are given in steps 1 and 2, of four updates each. The next prompt has NaN in one answer of 4."""
    folder = tmp_path_factory.mktemp("mixture")
    (folder / "hints.py").write_text(
        "import os\n"
        "def noted(messages, row, group):\n"
        "    with open(os.environ['SPY_FOLDER'] + '/groups', 'a') as file:\n"
        "        if row['extra_info']['fault']: print(len(group), file=file)\n"
        "    return messages\n"
    )
    info = [{"fault": "nan" * (row == 16), "once": "yes"} for row in range(48)]
    data = save_answered(folder / "train.parquet", make_prompts(48), extra_info=info, data_source=["words"] * 48)
    given = (f"distillation.off_policy.{key}" for key in ("nll_coef=0.3", "share=0.5", "steps=2"))
    return train(
        *("algorithm=opd_grpo", f"{ROLLOUT}.n=4", *FICKLE, f"data.train_files={data}", *given),
        *(f"{TEACHER}.prompt_fn={folder}/hints.py:noted", "trainer.v1.trainer_mode=separate_async"),
        *(f"{ACTOR}.ppo_mini_batch_size=2", "trainer.total_training_steps=4"),
    )


def prompts_seen(run, times):
    return [
        list(each) for update in run.updates for each, n in Counter(map(tuple, update.prompts)).items() if n == times
    ]


def test_async_rollouts_keep_the_group_and_a_prompt_fn_never_sees_the_failed_answer(async_mixture):
    run = async_mixture
    assert sum(run.curve("training/reward_failures")) == 1 and not run.curve("training/rollout_failure/evicted_samples")
    assert (run.folder / "groups").read_text().split()[-3:] == ["2"] * 3
    assert prompts_seen(run, times=3) == [prompt_ids(make_prompts(48)[16])]


def test_given_answers_beside_it_keep_to_their_steps_and_cost_no_update(async_mixture):
    run, given = async_mixture, prompts_seen(async_mixture, times=1)
    assert run.curve("training/gradient_steps") == [4, 8, 12, 16] and run.curve("off_policy/share")[-1] == 0
    assert len(given) == 8 * sum(run.curve("off_policy/share")) > 0
    assert all(prompt in map(prompt_ids, make_prompts(48)[:16]) for prompt in given)


def test_a_reward_that_comes_after_the_batch_fails_by_the_same_rule(train, tmp_path):
    prompts = [f"w{row} w20 w21" for row in range(12)]
    data = save_prompts(tmp_path / "train.parquet", prompts, data_source=["words"] * 12)
    manager = "reward.reward_manager"
    own = (
        f"{manager}.source=importlib",
        f"{manager}.name=ByFirstWord",
        f"{manager}.module.path=pkg://colocated_reward",
    )
    more = ("data.train_batch_size=12", f"{ROLLOUT}.n=2", f"data.val_files={data}", "trainer.test_freq=1")
    run = train(*FOUR_BY_FOUR, f"data.train_files={data}", *own, *more)
    metrics = run.steps[1].metrics
    assert len(run.first_episodes) == 22 and (metrics["training/reward_failures"], metrics["val-aux/failures"]) == (
        2,
        1,
    )
    assert metrics["training/gradient_steps"] == 1 and 1 <= metrics["critic/score/min"] < 2
    assert 1 <= metrics["val-core/words/reward/mean@1"] < 2 and "ByFirstWord of pkg://colocated_reward" in run.log
