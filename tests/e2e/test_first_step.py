"""The first step of a real run against plain transformers and torch."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import reference
from tests.support import several_updates as plain
from tests.support.exports import assert_exports
from tests.support.run_events import assert_the_fake_host_does_the_same
from tests.support.runs import ACTOR, ENDLESS, GREEDY, LOSS, RESPONSE_LENGTH, ROLLOUT, TEACHER
from tests.support.tiny_models import BASE_STOP, CHAT_STOP, CHAT_TEMPLATE, load_model, save_prompts
from verl_opd.runs.folder import RunFolder

pytestmark = pytest.mark.e2e


def expected(student, teacher, prompts, stops=(CHAT_STOP,), **options):
    student = load_model(student)
    episodes = reference.greedy_episodes(student, prompts, RESPONSE_LENGTH, stops)
    return reference.distillation_step(student, load_model(teacher), episodes, merged=stops, **options)


@pytest.fixture(scope="module")
def base_run(train, tiny, tmp_path_factory):
    """A student with another stop token and no chat template, at temperature 0.7, on one rank."""
    answers = {"reward_model": [{"ground_truth": "1"}] * 8, "data_source": ["mine"] * 8}
    validation = save_prompts(tmp_path_factory.mktemp("answered") / "val.parquet", tiny.prompts, **answers)
    return train(
        "algorithm=opd",
        f"actor_rollout_ref.model.path={tiny.base_student}",
        f"data.val_files={validation}",
        GREEDY,
        f"{ROLLOUT}.temperature=0.7",
        f"{ACTOR}.optim.lr=2e-3",
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.kl_loss_coef=0",
        *(f"distillation.horizon.{key}" for key in (f"start={RESPONSE_LENGTH}", "end=6", "steps=5")),
        "trainer.total_training_steps=6",
        "trainer.val_before_train=true",
        "trainer.test_freq=1",
        "trainer.keep_best.count=2",
        "trainer.keep_best.metric=val-aux/teacher_kl",
    )


def test_loss_and_gradient_norm_on_one_rank(base_run, tiny):
    right = expected(tiny.base_student, tiny.teacher, tiny.prompts, (BASE_STOP, CHAT_STOP), temperature=0.7)
    assert base_run.first_step == pytest.approx(right, rel=1e-4)
    assert base_run.curve("val-aux/teacher_kl")[0] == pytest.approx(right[0], rel=1e-4)


def test_the_fake_host_keeps_verls_order_of_events(base_run, tmp_path):
    assert_the_fake_host_does_the_same(base_run, tmp_path)


def test_the_student_nears_the_teacher_on_the_answers_that_it_began_with(base_run, tiny):
    stops = (BASE_STOP, CHAT_STOP)
    episodes = reference.greedy_episodes(load_model(tiny.base_student), tiny.prompts, RESPONSE_LENGTH, stops)
    trained = load_model(base_run.folder / "global_step_6" / "actor" / "huggingface")
    loss, _ = reference.distillation_step(trained, load_model(tiny.teacher), episodes, temperature=0.7, merged=stops)
    assert loss < 0.9 * base_run.first_step[0]


def test_the_horizon_limits_the_rollouts_and_no_validation(base_run):
    assert base_run.curve("response_length/max") == base_run.curve("training/horizon") == [10, 9, 8, 7, 6, 6]
    assert max(sample.length for sample in base_run.steps[6].samples if sample.split == "val") == RESPONSE_LENGTH
    assert base_run.curve("training/repeated_share") == [0] * 6 and not base_run.curve("training/drift_kl")


def test_no_pass_is_wasted_and_no_reference_is_built(base_run):
    validation = [("infer", "teacher"), ("infer", "base_student")]
    step = [("infer", "teacher"), ("update", "base_student"), *validation]
    assert base_run.events == [("build", "base_student"), ("build", "teacher"), *validation, *step * 6]


def test_the_plan_says_what_was_changed(base_run):
    assert "the student has no chat template, so it uses the teacher's" in base_run.log
    assert "use_kl_loss=false: its coefficient is 0" in base_run.log
    assert base_run.log.count("verl-opd plan") == 1


def test_the_best_and_the_latest_checkpoints_are_kept(base_run):
    kl = {step: record.metrics["val-aux/teacher_kl"] for step, record in base_run.steps.items() if step}
    kept = {int(path.name.split("_")[-1]) for path in base_run.folder.glob("global_step_*")}
    assert kept == {*sorted(kl, key=kl.get)[:2], 6}


def test_the_saved_student_loads_and_stops_at_both_tokens(base_run, tiny):
    folder = base_run.folder / "global_step_6" / "actor" / "huggingface"
    student = AutoModelForCausalLM.from_pretrained(folder)
    assert student.generation_config.eos_token_id == [BASE_STOP, CHAT_STOP]
    assert student.get_input_embeddings().padding_idx is None
    assert AutoTokenizer.from_pretrained(folder).chat_template == CHAT_TEMPLATE
    loss, _ = expected(folder, tiny.teacher, tiny.prompts, (BASE_STOP, CHAT_STOP), temperature=0.7)
    # The rollouts of the last validation came from these weights too, so this also shows that they were synced.
    assert base_run.curve("val-aux/teacher_kl")[-1] == pytest.approx(loss, rel=1e-3)


def test_the_best_checkpoint_is_exported_with_the_borrowed_template_and_both_stops(base_run, tiny, tmp_path):
    kl = {step: record.metrics["val-aux/teacher_kl"] for step, record in base_run.steps.items() if step}
    best = min(kl, key=kl.get)
    models = map(load_model, (base_run.folder / f"global_step_{best}" / "actor" / "huggingface", tiny.base_student))
    card = assert_exports(base_run, tmp_path, *models, tiny.prompts, (BASE_STOP, CHAT_STOP))
    assert f"`val-aux/teacher_kl`: {kl[best]:.4g}" in card and "on these same prompts" in card
    assert "Stops at `<eos>`, `<end>`" in card and "distillation.horizon.end=6" in card


def test_answers_without_a_reward_function_get_no_score(base_run):
    last = base_run.steps[6]
    assert not [name for name in last.metrics if name.startswith(("val-core/", "val-aux/mine/"))]
    assert {sample.reward for sample in last.samples_by_prompt("val").values()} == {None}


def test_the_run_folder_tells_the_whole_story(base_run):
    (launch,) = RunFolder(base_run.folder).launches()
    assert launch.versions["verl"] == "0.9.1" and launch.config["trainer"]["v1"]["trainer_mode"] == "sync"
    assert (base_run.folder / "config.yaml").exists()
    assert base_run.curve("training/gradient_steps") == [1, 2, 3, 4, 5, 6]
    assert base_run.curve("training/tokens")[-1] == pytest.approx(8 * sum(base_run.curve("response_length/mean")))
    last = base_run.steps[6]
    assert {sample.split for sample in last.samples} == {"train", "val"} and last.position_kl.starts[0] == 0
    assert all(len(sample.tokens) == len(sample.disagreement) > 0 for sample in last.samples)
    assert json.loads((base_run.folder / "checkpoints.json").read_text())["version"] == 1


@pytest.fixture(scope="module")
def fsdp1_run(start, tiny):
    """Seven rows on two ranks, with offloaded activations. One rank is killed after the first step."""
    run = start(
        *("algorithm=opd", f"{ACTOR}.strategy=fsdp", "trainer.n_gpus_per_node=2", *ENDLESS, GREEDY),
        *(f"actor_rollout_ref.model.path={tiny.tied_student}", f"{TEACHER}.model_path={tiny.padded_teacher}"),
        *(f"{LOSS}.support=full", f"{LOSS}.loss_mode=jsd", "data.train_batch_size=7"),
        *("actor_rollout_ref.model.enable_activation_offload=true", f"{ACTOR}.ppo_max_token_len_per_gpu=42"),
        simulate=[],
    )
    run.after_step(1).actors("WorkerDict")[-1].kill()
    return run.wait(expect_success=False, timeout=120)


@pytest.mark.slow
def test_the_full_vocabulary_on_fsdp1_with_a_padded_teacher_and_a_padding_row(fsdp1_run, tiny):
    right = expected(tiny.tied_student, tiny.padded_teacher, tiny.prompts[:7], kind="jsd", support="full")
    assert fsdp1_run.first_step == pytest.approx(right, rel=1e-4)


@pytest.mark.slow
def test_a_crash_of_one_rank_ends_every_process(fsdp1_run):
    assert not list(fsdp1_run.folder.glob("global_step_*"))
    fsdp1_run.assert_no_process_is_left()


@pytest.fixture(scope="module")
def four_updates(start, tiny, tmp_path_factory):
    """The second step's rows go to a loop that returns no log-probs."""
    folder = tmp_path_factory.mktemp("loops")
    (loops := folder / "loops.yaml").write_text(
        json.dumps([{"name": "mute", "_target_": "run_extras.WithoutLogProbs"}])
    )
    data = save_prompts(folder / "data.parquet", tiny.prompts * 2, agent_name=[None] * 8 + ["mute"] * 8)
    overrides = (*plain.OPTIMIZER, *plain.OBJECTIVES["direct"], f"{ACTOR}.ppo_epochs=4", "trainer.n_gpus_per_node=2")
    overrides += (f"data.train_files={data}", f"{ROLLOUT}.agent.agent_loop_config_path={loops}", *ENDLESS)
    return start("algorithm=opd", *overrides, env={"SPY_KEEP_SAMPLES": "1"}).wait(expect_success=False)


@pytest.mark.slow
def test_a_loop_without_log_probs_stops_a_run_whose_answers_are_stale(four_updates):
    assert "The agent loop returns no response_logprobs" in four_updates.log.split("verl-opd stopped: ")[1]
    assert list(four_updates.steps) == [1] and len(four_updates.updates) == 4


@pytest.mark.slow
def test_four_updates_on_two_ranks_match_a_plain_loop(four_updates, tiny):
    run = four_updates
    samples = (row for file in run.folder.glob("samples_1_*.json") for row in json.loads(file.read_text()))
    rows, student = [reference.Episode(*row[:3]) for row in samples], load_model(tiny.student)
    drift = plain.train(student, load_model(tiny.teacher), [rows] * 4, "direct")
    trained = load_model(run.folder / "global_step_1" / "actor" / "huggingface").state_dict()
    print(error := plain.worst_error(trained, student, load_model(tiny.student)))
    assert error < 1e-4 and run.curve("training/drift_kl") == pytest.approx([drift], rel=1e-3)
    assert run.curve("training/gradient_steps") == [4] and run.events.count(("infer", "teacher")) == 1
