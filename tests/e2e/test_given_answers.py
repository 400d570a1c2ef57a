"""Given answers, through the real main_ppo."""

import shutil

import pytest
import torch

from tests.e2e.test_teachers import added
from tests.support import reference
from tests.support.byte_models import texts
from tests.support.byte_reference import Comparison, Speaker
from tests.support.environments import serve_test_environment
from tests.support.given_data import answer_of, given_episode, save_answered
from tests.support.run_extras import low_words
from tests.support.runs import ACTOR, GREEDY, LOSS, REWARD, ROLLOUT, TEACHER
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import load_model, make_prompts, make_tokenizer, prompt_ids, save_prompts
from verl_opd.report import write_report

pytestmark = pytest.mark.e2e
GIVEN, MODEL = "distillation.off_policy", "actor_rollout_ref.model"
NLL, TWO_RANKS = f"{GIVEN}.nll_coef=0.3", "trainer.n_gpus_per_node=2"
PROMPTS = make_prompts(48, seed=1)
SAMPLES = 3
PRESETS = {"opd": ["algorithm=opd"], "opd_grpo": ["algorithm=opd_grpo", f"{ROLLOUT}.n={SAMPLES}", *REWARD]}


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


def assert_first_step(run, tiny, preset, share):
    given, own = sources(run)
    assert {tuple(row.prompt) for row in given + own} == {tuple(prompt_ids(text)) for text in PROMPTS[:8]}
    assert len(own) == (8 - len(given)) * (SAMPLES if preset == "opd_grpo" else 1)
    assert len(given) == 8 if share == 1 else 0 < len(given) < 8
    assert any(0 in row.mask for row in given), "a conversation is among them"
    assert first_step(run) == pytest.approx(plain_step(run, tiny, preset), rel=1e-4)
    assert run.curve("off_policy/share")[0] == len(given) / 8


@pytest.fixture(scope="module")
def two_stages(train, data, tiny):
    """Half the answers are given in steps 1 and 2, with GRPO on two ranks."""
    return train(
        *PRESETS["opd_grpo"],
        data,
        TWO_RANKS,
        NLL,
        f"{GIVEN}.share=0.5",
        f"{GIVEN}.steps=2",
        "trainer.total_training_steps=3",
    )


def test_a_mixed_step_of_opd_grpo_on_two_ranks(two_stages, tiny):
    assert_first_step(two_stages, tiny, "opd_grpo", 0.5)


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
@pytest.mark.parametrize(("preset", "share"), [("opd", 1), ("opd", 0.5), ("opd_grpo", 1)])
def test_the_first_step_on_two_ranks(train, data, tiny, preset, share):
    passes = ["algorithm.force_on_policy_ratio=false"] + [f"{ACTOR}.use_kl_loss=true"] * (share == 1)
    run = train(*PRESETS[preset], data, TWO_RANKS, NLL, f"{GIVEN}.share={share}", *passes)
    assert_first_step(run, tiny, preset, share)
    passes = [name for event, name in run.events if event == "infer"]
    assert passes == {("opd", 1): ["teacher"], ("opd", 0.5): ["teacher", "student"], ("opd_grpo", 1): []}[preset, share]


@pytest.mark.slow
def test_on_megatron_with_server_teachers(train, data, tiny):
    with serve_model(tiny.teacher) as server:
        teachers = (
            f"{TEACHER}.key=a",
            f"{TEACHER}.url={server.url}",
            *added("b", model_path=tiny.teacher, placement="pool"),
        )
        layout = ("model_engine=megatron", TWO_RANKS, f"{ACTOR}.megatron.tensor_model_parallel_size=2")
        run = train("algorithm=opd", data, NLL, f"{GIVEN}.share=0.5", *teachers, *layout, simulate=[])
    assert_first_step(run, tiny, "opd", 0.5)


@pytest.mark.slow
def test_on_the_whole_vocabulary_and_with_as_many_updates_as_without_them(train, data, tiny):
    overrides = (
        *PRESETS["opd_grpo"],
        f"{LOSS}.loss_mode=jsd",
        f"{LOSS}.support=full",
        f"{ACTOR}.ppo_mini_batch_size=4",
    )
    run = train(*overrides, data, f"{GIVEN}.share=1", f"{GIVEN}.steps=1", "trainer.total_training_steps=2")
    assert run.curve("training/gradient_steps") == [2, 4] and [len(update.prompts) for update in run.updates] == [
        4,
        4,
        12,
        12,
    ]
    models = load_model(tiny.student), load_model(tiny.teacher)
    reference.distillation_step(*models, sources(run)[0], kind="jsd", support="full")
    expected = torch.cat([parameter.grad.flatten() for parameter in models[0].parameters()])
    assert (run.first_gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
def test_with_another_tokenizer(train, spellers, tmp_path):
    prompts, answers = texts(8, seed=5), texts(8, seed=6)
    data = save_prompts(tmp_path / "data.parquet", prompts, response=answers)
    models = (f"{MODEL}.path={spellers['student']}", f"{TEACHER}.model_path={spellers['digits']}")
    run = train("algorithm=opd", *models, f"data.train_files={data}", f"{GIVEN}.share=1", "data.max_response_length=40")
    student, teacher = Speaker(spellers["student"]), Speaker(spellers["digits"])
    tokens = [[*student.tokenizer.encode(text), student.tokenizer.eos_token_id] for text in answers]
    losses = [Comparison(student, teacher, *row).divergences() for row in zip(prompts, tokens, strict=True)]
    assert first_step(run) == pytest.approx(
        reference.loss_and_gradient_norm(torch.cat(losses).mean(), student.model), 1e-4
    )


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


@pytest.mark.slow
def test_an_async_mixture_with_several_updates_a_step(train, data):
    overrides = (
        "trainer.v1.trainer_mode=separate_async",
        f"{ACTOR}.ppo_mini_batch_size=2",
        "trainer.total_training_steps=4",
    )
    run = train(*PRESETS["opd_grpo"], data, NLL, f"{GIVEN}.share=0.5", f"{GIVEN}.steps=2", *overrides)
    assert run.curve("training/gradient_steps") == [4, 8, 12, 16] and run.curve("off_policy/share")[-1] == 0
    given = [prompt for update in run.updates for prompt in update.prompts if update.prompts.count(prompt) == 1]
    assert len(given) == 8 * sum(run.curve("off_policy/share")) > 0
    assert all(prompt in map(prompt_ids, PROMPTS[:16]) for prompt in given)


@pytest.mark.slow
def test_a_run_without_them_ignores_a_column_with_gaps(train, tiny, tmp_path):
    data = save_prompts(tmp_path / "data.parquet", PROMPTS[:8], response=[None, answer_of(PROMPTS[0])] * 4)
    run = train("algorithm=opd", f"data.train_files={data}", *REWARD)
    assert len(run.first_episodes) == 8 and not run.curve("off_policy/share")


SCHEDULE = (
    GREEDY,
    NLL,
    f"{GIVEN}.steps=2",
    f"{ACTOR}.optim.lr=1e-3",
    "trainer.total_training_steps=4",
    "trainer.save_freq=1",
)


@pytest.fixture(scope="module", params=[1, 0.5])
def unbroken(request, train, data):
    overrides = ("algorithm=opd", data, *SCHEDULE, f"{GIVEN}.share={request.param}")
    return request.param, overrides, train(*overrides)


@pytest.mark.slow
def test_a_step_of_given_answers_alone_leaves_the_rollout_engine_asleep(unbroken, tiny):
    share, _, run = unbroken
    assert run.updates_and_sends == ("sUUsUsUs" if share == 1 else "sUsUsUsUs")
    student = load_model(run.folder / "global_step_2" / "actor" / "huggingface")
    episodes = reference.greedy_episodes(student, PROMPTS[16:24], 10, [2])
    right, _ = reference.distillation_step(student, load_model(tiny.teacher), episodes)
    assert run.steps[3].metrics["on_policy/loss"] == pytest.approx(right, rel=1e-4), "it woke with the latest weights"
    assert ("response_length/mean" in run.steps[1].metrics) == ("actor/entropy" in run.steps[1].metrics) == (share < 1)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2, 3], ids=["before", "at", "after"])
def test_a_run_resumed_around_the_switch_equals_the_unbroken_one(unbroken, train, tmp_path, step):
    _, overrides, whole = unbroken
    shutil.copytree(whole.folder, tmp_path / "run")
    for later in range(step + 1, 5):
        shutil.rmtree(tmp_path / "run" / f"global_step_{later}")
    run = train(*overrides, folder=tmp_path / "run")
    assert run.updates[4:] == whole.updates[step:] and run.curve("off_policy/share") == whole.curve("off_policy/share")
    assert run.curve("actor/loss") == pytest.approx(whole.curve("actor/loss"), rel=1e-5)
    # Rows are summed in their order of arrival, and Adam magnifies that rounding where a gradient is nearly 0.
    difference = (run.weights(4) - whole.weights(4)).norm() / (whole.weights(4) - whole.weights(3)).norm()
    print(f"{difference:.1e} of one update")
    assert difference < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_the_async_modes_switch_at_the_same_step_also_on_a_resume(train, data, tiny, tmp_path, mode):
    overrides = (
        "algorithm=opd",
        data,
        *SCHEDULE,
        f"{GIVEN}.share=1",
        f"{GIVEN}.steps=3",
        f"trainer.v1.trainer_mode={mode}",
    )
    overrides += ("trainer.total_training_steps=5", f"data.val_files={tiny.data}", "trainer.test_freq=4")
    whole = train(*overrides)
    assert first_step(whole) == pytest.approx(plain_step(whole, tiny, "opd"), rel=1e-4) and not sources(whole)[1]
    assert whole.curve("off_policy/share") == [1, 1, 1, 0, 0] and whole.curve("val-aux/teacher_kl")[0] > 0
    assert whole.updates_and_sends.lstrip("s").startswith("UUsUs")
    assert whole.steps[4].metrics["training/off_policy/trajectory_staleness_worst/max"] <= 1
    shutil.copytree(whole.folder, tmp_path / "run")
    for later in (3, 4, 5):
        shutil.rmtree(tmp_path / "run" / f"global_step_{later}")
    run = train(*overrides, folder=tmp_path / "run")
    assert run.curve("off_policy/share") == [1, 1, 1, 0, 0] and run.updates[5].prompts == whole.updates[2].prompts
    assert run.curve("actor/loss")[2] == pytest.approx(whole.curve("actor/loss")[2], rel=1e-5)


@pytest.mark.slow
def test_validation_amid_given_steps_has_the_latest_weights_with_lora_too(train, data, tiny):
    overrides = ("algorithm=opd", data, NLL, f"{GIVEN}.share=1", f"{MODEL}.lora_rank=4", f"{ACTOR}.optim.lr=1e-2")
    overrides += (
        f"data.val_files={tiny.data}",
        "data.val_batch_size=4",
        "trainer.test_freq=2",
        "trainer.total_training_steps=4",
    )
    run = train(*overrides)
    student = load_model(run.folder / "global_step_4" / "actor" / "huggingface")
    episodes = reference.greedy_episodes(student, tiny.prompts, 10, [2])
    right, _ = reference.distillation_step(student, load_model(tiny.teacher), episodes)
    assert run.curve("val-aux/teacher_kl")[-1] == pytest.approx(right, rel=1e-3)
