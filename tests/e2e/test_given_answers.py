"""Given answers, through the real main_ppo. An async mixture is in test_failing_rewards."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import reference
from tests.support.environments import serve_test_environment
from tests.support.given_data import given_episode, save_answered
from tests.support.run_events import assert_the_fake_host_does_the_same
from tests.support.run_extras import low_words
from tests.support.runs import ACTOR, LOSS, REWARD, ROLLOUT, TEACHER, added_teacher
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import load_model, make_prompts, make_tokenizer, prompt_ids
from verl_opd.report import write_report

pytestmark = pytest.mark.e2e
GIVEN, MODEL = "distillation.off_policy", "actor_rollout_ref.model"
NLL, TWO_RANKS = f"{GIVEN}.nll_coef=0.3", "trainer.n_gpus_per_node=2"
PROMPTS = make_prompts(48, seed=1)
SAMPLES = 3
GRPO = ("algorithm=opd_grpo", f"{ROLLOUT}.n={SAMPLES}", *REWARD)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "answered.parquet"
    return f"data.train_files={save_answered(path, PROMPTS, data_source=['a', 'b'] * 24)}"


def sources(run):
    """The rows of the first step: those that are their prompt's given answer, and the others."""
    rows, given = run.first_episodes, list(map(given_episode, PROMPTS))
    return [row for row in rows if row in given], [row for row in rows if row not in given]


def plain_step(run, tiny, preset, tail="sampled"):
    student, teacher, (given, own) = load_model(tiny.student), load_model(tiny.teacher), sources(run)
    rewards = [low_words(make_tokenizer().decode(row.response, skip_special_tokens=True)) for row in own]
    per_token = []
    for row, reward in zip(given + own, [None] * len(given) + rewards, strict=True):
        q, p = (
            reference.symbol_probs(reference.response_logits(m, row.prompt, row.response)) for m in (student, teacher)
        )
        log_q, log_p = (probs.log()[range(len(row.response)), row.response] for probs in (q, p.detach()))
        rows_tail = "bucket" if reward is None else tail
        loss = reference.divergence(q, p.detach(), tail=rows_tail, tokens=row.response) if preset == "opd" else 0
        if reward is None:
            loss = loss - 0.3 * log_q
        elif preset == "opd_grpo":
            group = torch.tensor([its for other, its in zip(own, rewards, strict=True) if other.prompt == row.prompt])
            advantage = (reward - group.mean()) / (group.std() + 1e-6) + (log_p - log_q).detach()
            loss = -advantage * (log_q - log_q.detach()).exp()
        per_token.append(loss[torch.tensor(row.mask).bool()])
    return reference.loss_and_gradient_norm(torch.cat(per_token).mean(), student)


def first_step(run):
    return run.curve("actor/loss")[0], run.curve("actor/grad_norm")[0]


def assert_first_step_is_mixed_and_right(run, tiny):
    given, own = sources(run)
    assert {tuple(row.prompt) for row in given + own} == {tuple(prompt_ids(text)) for text in PROMPTS[:8]}
    assert len(own) == (8 - len(given)) * SAMPLES and 0 < len(given) < 8
    assert any(0 in row.mask for row in given), "a conversation is among them"
    assert first_step(run) == pytest.approx(plain_step(run, tiny, "opd_grpo"), rel=1e-4)
    assert run.curve("off_policy/share")[0] == len(given) / 8


@pytest.fixture(scope="module")
def two_stages(train, data, tiny):
    """Half the answers are given in steps 1 and 2, with GRPO on two ranks."""
    return train(
        *GRPO,
        data,
        TWO_RANKS,
        NLL,
        f"{GIVEN}.share=0.5",
        f"{GIVEN}.steps=2",
        "trainer.total_training_steps=3",
    )


def test_a_mixed_step_of_opd_grpo_on_two_ranks(two_stages, tiny):
    assert_first_step_is_mixed_and_right(two_stages, tiny)


def test_the_fake_host_keeps_verls_order_of_events(two_stages, tmp_path):
    assert_the_fake_host_does_the_same(two_stages, tmp_path)


def test_rewards_and_lengths_are_those_of_the_students_own_answers(two_stages):
    (given, own), metrics = sources(two_stages), two_stages.steps[1].metrics
    rewards = [low_words(make_tokenizer().decode(row.response, skip_special_tokens=True)) for row in own]
    assert metrics["critic/score/mean"] == pytest.approx(sum(rewards) / len(own), rel=1e-5)
    assert metrics["response_length/mean"] == pytest.approx(sum(len(row.response) for row in own) / len(own))
    assert metrics["off_policy/response_length"] == pytest.approx(sum(sum(row.mask) for row in given) / len(given))
    assert metrics["off_policy/truncated_share"] == pytest.approx(
        sum(row.response[-1] != 2 for row in given) / len(given)
    )


def test_the_records_and_the_report_mark_the_switch(two_stages):
    assert (
        two_stages.curve("off_policy/scheduled_share") == [0.5, 0.5, 0] and len(two_stages.curve("off_policy/nll")) == 2
    )
    assert [{each.split for each in step.samples} for step in two_stages.steps.values()] == [{"train", "given"}] * 2 + [
        {"train"}
    ]
    assert "The given answers end with step 2" in two_stages.log
    page = write_report([two_stages.folder]).read_text()
    for text in (
        "50%, up to step 2",
        "the given answers end with step 2",
        "NLL of given answers",
        "Latest given answers",
    ):
        assert text in page


@pytest.mark.slow
def test_on_megatrons_interleaved_pipeline_with_a_teacher_in_each_place(train, tiny, tmp_path):
    models = SimpleNamespace(student=tiny.deep_tied, teacher=tiny.deep_teacher)
    data = save_answered(tmp_path / "data.parquet", PROMPTS, data_source=["near", "far", "pooled"] * 16)
    with serve_model(models.teacher) as server:
        run = train(
            *(*GRPO, f"data.train_files={data}", NLL, f"{GIVEN}.share=0.5", "trainer.save_freq=-1"),
            *(f"{MODEL}.path={models.student}", f"{TEACHER}.model_path={models.teacher}", f"{TEACHER}.key=near"),
            *added_teacher("far", model_path=models.teacher, url=server.url),
            *added_teacher("pooled", model_path=models.teacher, placement="pool"),
            *("model_engine=megatron", TWO_RANKS, f"{ACTOR}.megatron.pipeline_model_parallel_size=2"),
            f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size=2",
            simulate=[],
        )
    assert_first_step_is_mixed_and_right(run, models)


@pytest.fixture(scope="module")
def all_given(train, data):
    """All answers are given in steps 1 and 2, and each step has two updates."""
    return train(
        *(*GRPO, data, f"{LOSS}.loss_mode=jsd", f"{LOSS}.support=full", f"{ACTOR}.ppo_mini_batch_size=4"),
        *(f"{GIVEN}.share=1", f"{GIVEN}.steps=2", "trainer.total_training_steps=3", f"{ACTOR}.optim.lr=1e-3"),
    )


@pytest.mark.slow
def test_on_the_whole_vocabulary_and_with_as_many_updates_as_without_them(all_given, tiny):
    assert all_given.curve("training/gradient_steps") == [2, 4, 6]
    assert [len(update.prompts) for update in all_given.updates] == [4, 4, 4, 4, 12, 12]
    models = load_model(tiny.student), load_model(tiny.teacher)
    reference.distillation_step(*models, sources(all_given)[0], kind="jsd", support="full")
    expected = torch.cat([parameter.grad.flatten() for parameter in models[0].parameters()])
    assert (all_given.first_gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
def test_steps_of_given_answers_alone_leave_the_rollout_engine_asleep_and_need_no_old_pass(all_given):
    assert all_given.updates_and_sends == "sUUUUsUUs"
    assert [name for event, name in all_given.events if event == "infer"] == ["teacher"] * 3 + ["student"]
    assert not {"response_length/mean", "actor/entropy"} & all_given.steps[1].metrics.keys()
    assert all_given.steps[3].metrics["training/rollout_probs_diff_max"] < 1e-4, "it woke with the latest weights"


@pytest.mark.slow
def test_beside_episodes_in_an_environment_and_in_bf16_on_the_second_device(train, tiny, tmp_path):
    resets = [{"turns": 2, "delay": 0.0, "fault": "", "start": "begin"}] * 8
    data = save_answered(tmp_path / "data.parquet", PROMPTS[:8], reset=resets)
    with serve_test_environment(capacity=64) as url:
        overrides = (f"openenv.url={url}", "openenv.max_turn_tokens=1", "algorithm.rollout_correction.rollout_is=token")
        overrides += (f"{LOSS}.tail=bucket",)  # one token that bf16 moves out of the top k would change a sampled tail
        run = train(
            "algorithm=opd", f"data.train_files={data}", NLL, f"{GIVEN}.share=0.5", *overrides, simulate=["--bf16"]
        )
    assert all(sources(run)) and run.curve("training/rollout_failures") == [0]
    assert first_step(run) == pytest.approx(plain_step(run, tiny, "opd", "bucket"), rel=0.02)
