"""What the guards say of given answers."""

import pytest

from tests.support.runs import ACTOR, LOSS, REWARD, ROLLOUT, SUPPORT, TEACHER
from tests.support.tiny_models import chat, save_prompts
from verl_opd.config.guards import answer_rules
from verl_opd.config.guards.findings import Refused

GIVEN = "distillation.off_policy"
ALL = f"{GIVEN}.share=1"
REPLY = {"role": "assistant", "content": "w1"}
TURNS = [REPLY, *chat("w2"), REPLY]


@pytest.fixture
def with_answers(guard, tiny, tmp_path):
    def run(*overrides, response=("w1 w2",) * 8, **columns):
        prompts = tiny.prompts * (len(response) // 8)
        data = save_prompts(tmp_path / "data.parquet", prompts, response=list(response), **columns)
        return guard(f"data.train_files={data}", *overrides)

    return run


def test_the_plan_counts_the_answers_that_will_be_cut(with_answers):
    answers = ["w1 " * count for count in (1, 8, 9, 10, 11, 40, 10, 2)]
    overrides = (f"{GIVEN}.share=0.25", f"{GIVEN}.steps=2", f"{GIVEN}.nll_coef=0.5", "trainer.total_training_steps=3")
    plan = with_answers(*overrides, response=answers, response_stopped=[True] * 6 + [False] * 2).plan
    assert (
        "25% of the prompts train on the column response and '<end>', up to step 2; 3 of 8 answers will be cut" in plan
    )
    assert "2 did not stop" in plan and "0.5 × the NLL of given answers" in plan and "warning" not in plan


def test_in_a_large_file_the_count_is_an_estimate(with_answers, monkeypatch):
    monkeypatch.setattr(answer_rules, "_MOST_TOKENIZED", 4)
    plan = with_answers(ALL, response=["w1"] * 4 + ["w1 " * 20] * 12).plan
    assert "about 12 of 16 answers will be cut" in plan and "Most given answers are cut" in plan


@pytest.mark.parametrize("empty", [None, "", " \n"])
def test_an_empty_answer_is_refused_with_its_row(with_answers, tiny, empty):
    with pytest.raises(
        Refused, match=f"row 3 of data.train_files, whose prompt ends with '{tiny.prompts[2]}', is empty; 1 more"
    ):
        with_answers(f"{GIVEN}.share=0.5", response=["w1", "w2", empty, "w3"] * 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([ALL, f"{GIVEN}.response_key=text"], "has no column distillation.off_policy.response_key=text; it has prompt"),
        ([f"{GIVEN}.share=1.5"], "must be a number from 0 to 1"),
        ([ALL, f"{GIVEN}.steps=0"], "steps=0 must be a whole number"),
        ([ALL, f"+{GIVEN}.lmbda=1"], "off_policy.lmbda is not a key"),
        ([f"{GIVEN}.steps=5"], "have no effect, since distillation.off_policy.share=0"),
        ([f"{GIVEN}.nll_coef=1"], "have no effect, since distillation.off_policy.share=0"),
        ([f"{GIVEN}.share=0.1"], "of 8 prompts, that is less than one"),
        ([ALL, "algorithm=opd_pg"], "share=1 has no effect: a given answer stays out of the policy loss"),
        ([ALL, "algorithm=opd_grpo", *REWARD], "has no effect.*nll_coef=1"),
        ([ALL, f"{LOSS}.loss_mode=k1", f"{LOSS}.use_policy_gradient=true"], "has no effect"),
        ([ALL, f"{TEACHER}.prompt_fn=successful_sibling", f"{ROLLOUT}.n=2", *REWARD], "a given answer has no group"),
        ([ALL, "critic.enable=true"], "a critic would learn no reward"),
        ([ALL, "+algorithm.filter_groups.enable=true"], "filter_groups.enable=false"),
        ([ALL, f"{ROLLOUT}.enable_rollout_routing_replay=true"], "no routes to replay"),
        ([ALL, f"{ACTOR}.policy_loss.loss_mode=bypass_mode"], "bypass_mode fails on a micro-batch"),
    ],
)
def test_refusals(with_answers, overrides, message):
    with pytest.raises(Refused, match=message):
        with_answers(*overrides)


def test_a_teacher_that_reads_by_bytes_takes_several_turns_but_not_two_in_a_row(with_answers, spellers):
    models = (f"actor_rollout_ref.model.path={spellers['student']}", f"{TEACHER}.model_path={spellers['digits']}")
    models += ("data.max_prompt_length=100",)
    assert "100% of the prompts train on the column" in with_answers(ALL, *models, response=[TURNS] * 8).plan
    twice = [REPLY, REPLY]
    with pytest.raises(Refused, match=r"row 2 .* two turns of the assistant in a row, which .* cannot follow by bytes"):
        with_answers(ALL, *models, response=[[REPLY], twice] * 4)
    plan = with_answers(ALL, *models, "algorithm=opd_pg", f"{GIVEN}.nll_coef=1", response=[twice] * 8).plan
    assert "no teacher reads them" in plan


def test_a_conversation_that_begins_within_the_teachers_own_prompt_is_refused(with_answers):
    whole = [[*chat("w1"), *chat("w2"), REPLY]] * 8
    with pytest.raises(Refused, match="begins within the prompt"):
        with_answers(ALL, f"{TEACHER}.prompt_key=hint", response=whole, hint=["w3"] * 8)


def test_a_switch_that_never_comes_is_warned_of(with_answers):
    assert "never comes to the switch" in with_answers(ALL, f"{GIVEN}.steps=1").plan


def test_plain_fine_tuning_needs_neither_teacher_nor_reward(with_answers):
    plan = with_answers("algorithm=dr_grpo", f"{TEACHER}.model_path=null", ALL, f"{GIVEN}.nll_coef=1").plan
    assert "100% of the prompts train on the column response and '<end>', at every step" in plan


def test_an_evaluation_needs_no_answers(guard):
    assert "given  " not in guard(ALL, f"{GIVEN}.steps=5", "trainer.val_only=true", "data.val_files={answered}").plan


def test_of_a_custom_data_set_the_first_rows_are_checked(with_answers):
    custom = (f"data.custom_cls.path={SUPPORT}/own_data_sets.py", "data.custom_cls.name=WithAnswers")
    assert "0 of the first 8 answers" in with_answers(ALL, f"{GIVEN}.response_key=echo", *custom).plan
