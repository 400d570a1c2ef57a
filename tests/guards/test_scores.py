"""What the guards say about rewards, validation and loggers, and about `verl-opd eval`."""

import pytest

from tests.support import tiny_models as make
from tests.support.configs import config_with
from tests.support.runs import REWARD, TEACHER, TINY
from verl_opd.config.guards import guard_evaluation
from verl_opd.config.guards.findings import Refused

FUNCTION = "reward.custom_reward_function"
MATH = f"{FUNCTION}.path=pkg://verl_opd.rewards.math"
VALIDATING = "data.val_files={routed}", "trainer.test_freq=1"


def test_answers_without_a_reward_function_give_no_score_and_no_ranking(guard):
    assert "nothing scores the validation of data_source=a, b. " in (plan := guard(*VALIDATING).plan) and MATH in plan
    assert "no score" not in guard(*VALIDATING, MATH).plan + guard(*VALIDATING, "data.val_files={answered}").plan
    with pytest.raises(Refused, match=r"validation gives no score.*keep_best.metric=val-aux/teacher_kl"):
        guard(*VALIDATING, "trainer.keep_best.count=1", "trainer.keep_best.metric=val-core/a/reward/mean@1")


def test_the_plan_counts_the_validation_prompts_that_are_too_long(guard, tmp_path):
    data = make.save_prompts(tmp_path / "val.parquet", ["w1"] * 117 + ["w1 " * 40] * 383)
    plan = guard(f"data.val_files={data}", "trainer.test_freq=1").plan
    assert "on 117 of the 500 prompts" in plan and "warning    383 of the 500 prompts of data.val_files" in plan


@pytest.mark.parametrize(
    ("parameters", "overrides", "message"),
    [
        (
            "completion, answer",
            (),
            "missing a required argument: 'completion'. verl passes it data_source, solution_str",
        ),
        ("data_source, solution_str, ground_truth", (), "unexpected keyword argument 'extra_info'"),
        ("data_source, solution_str, ground_truth, extra_info", (f"+{FUNCTION}.reward_kwargs.scale=2",), "'scale'"),
        ("solution_str, scale, **_", (), "missing a required argument: 'scale'"),
        ("solution_str, scale, **_", (f"+{FUNCTION}.reward_kwargs.scale=2",), None),
    ],
)
def test_a_reward_function_must_take_verls_arguments_and_is_not_called(guard, tmp_path, parameters, overrides, message):
    (tmp_path / "mine.py").write_text(f"def compute_score({parameters}):\n    raise SystemExit\n")
    launch = f"{FUNCTION}.path={tmp_path / 'mine.py'}", *overrides
    if message:
        with pytest.raises(Refused, match=message):
            guard(*launch)
    else:
        assert guard(*launch).plan


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((MATH, f"+{FUNCTION}.reward_kwargs.answer_format=boxed"), "answer_format=boxed must be one of"),
        (("trainer.logger=[console,wand]",), "trainer.logger has wand, which verl does not know. Choose from wandb"),
        (("trainer.logger=consol",), "trainer.logger has consol,"),
        (("trainer.logger=[swanlab]",), "Run pip install swanlab"),
    ],
)
def test_refusals(guard, overrides, message):
    with pytest.raises(Refused, match=message):
        guard(*overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "`eval` needs data.val_files"),
        (("data.val_files={routed}",), "Nothing can score the prompts of data.val_files"),
        (("data.val_files={routed}", *REWARD, "reward.reward_model.enable=true"), "`eval` runs no reward model"),
        (
            ("data.val_files={routed}", "model_engine=megatron", "actor_rollout_ref.model.lora.adapter_path=saved"),
            "lora.adapter_path, which is in Megatron's own format",
        ),
    ],
)
def test_eval_refuses_before_ray_starts(files, inspector, overrides, message):
    launch = ["algorithm=opd", "hardware=cpu", *TINY, "actor_rollout_ref.model.path={student}"]
    launch += [f"{TEACHER}.model_path={{teacher}}", "data.train_files={routed}", *overrides]
    with pytest.raises(Refused, match=message):
        guard_evaluation(config_with(*(each.format(**files) for each in launch)), inspector)
