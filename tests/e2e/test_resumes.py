"""Launches in a folder that has been used: with other settings, afresh, to evaluate, and as a sweep's trials."""

import shutil

import pytest

from tests.support import reference
from tests.support.runs import ACTOR, GREEDY, LOSS, RESPONSE_LENGTH, TEACHER
from tests.support.tiny_models import CHAT_STOP, load_model, make_prompts, prompt_ids, save_prompts
from verl_opd.runs.folder import RunFolder

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
MODEL = "actor_rollout_ref.model"
RECORDS = ("steps.jsonl", "launches.jsonl", "config.yaml", "checkpoints.json", "report.html")


def batch_of(texts):
    return sorted(map(prompt_ids, texts))


def greedy_loss(student, teacher, texts):
    episodes = reference.greedy_episodes(student, texts, RESPONSE_LENGTH, [CHAT_STOP])
    return reference.distillation_step(student, load_model(teacher), episodes)[0]


@pytest.fixture(scope="module")
def first(train, tiny, tmp_path_factory):
    """Four steps into 48 prompts."""
    data = save_prompts(tmp_path_factory.mktemp("data") / "first.parquet", make_prompts(48))
    overrides = ("algorithm=opd", GREEDY, f"data.train_files={data}", f"data.val_files={tiny.data}")
    overrides += (f"{ACTOR}.optim.lr=1e-2", "trainer.total_training_steps=4", "trainer.save_freq=2")
    overrides += ("trainer.test_freq=4", "trainer.quiet=true")
    return overrides, train(*overrides)


@pytest.fixture
def again(first, train, tmp_path):
    """Launches in a copy of the first run's folder."""
    overrides, run = first
    shutil.copytree(run.folder, tmp_path / "run")
    return lambda *changes: train(*overrides, *changes, folder=tmp_path / "run")


@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_another_rate_teacher_and_smaller_data_take_effect(again, tiny, tmp_path, mode):
    texts = make_prompts(16, seed=3)
    data = save_prompts(tmp_path / "small.parquet", texts)
    changes = (f"{ACTOR}.optim.lr=1e-5", f"{TEACHER}.model_path={tiny.steady_teacher}", f"data.train_files={data}")
    run = again(*changes, "trainer.total_training_steps=6", f"trainer.v1.trainer_mode={mode}")
    assert "resumes    from step 4" in run.log and f"changed    {ACTOR}.optim.lr=1e-05 was 0.01: applied" in run.log
    assert [update.lr for update in run.updates] == [1e-2] * 4 + [1e-5] * 2
    assert (run.weights(6) - run.weights(4)).abs().max() < 1e-4
    if mode == "sync":
        assert [update.prompts for update in run.updates[4:]] == [batch_of(texts[:8]), batch_of(texts[8:])]
        student = load_model(run.folder / "global_step_4" / "actor" / "huggingface")
        right = greedy_loss(student, tiny.steady_teacher, texts[:8])
        assert run.steps[5].metrics["actor/distillation/loss"] == pytest.approx(right, rel=1e-4)
    else:
        assert all(prompt in batch_of(texts) for update in run.updates[4:] for prompt in update.prompts)


def test_with_its_newest_checkpoint_damaged_and_loader_workers_it_goes_on_from_the_older(again, first, tmp_path):
    (tmp_path / "run" / "global_step_4" / "data.pt").write_bytes(b"")
    run = again("data.dataloader_num_workers=1")
    assert [update.number for update in run.updates] == [1, 2, 3, 4, 3, 4] and run.updates[4:] == run.updates[2:4]
    assert (run.weights(4) - first[1].weights(4)).abs().max() < 1e-5
    (earlier,) = (run.folder / "earlier").iterdir()
    assert run.in_subfolder(earlier).weights(4).equal(first[1].weights(4))


def test_a_length_limit_that_filters_more_prompts_starts_the_data_again(again):
    run = again("data.max_prompt_length=10", "trainer.total_training_steps=5")
    short = [text for text in make_prompts(48) if len(prompt_ids(text)) <= 10]
    assert len(short) < 48 and run.updates[4].prompts == batch_of(short[:8])


def test_a_fresh_run_sets_the_old_one_aside_where_it_can_go_on(again, first, train):
    run = again("trainer.resume_mode=disable", "trainer.total_training_steps=2", f"{LOSS}.loss_mode=jsd")
    (earlier,) = (run.folder / "earlier").iterdir()
    assert list(run.steps) == [1, 2] and "at step 4" not in run.log and "global_step_2/actor/huggingface" in run.log
    assert len(RunFolder(earlier).steps()) == 4 and (earlier / "report.html").exists()
    old = train(*first[0], "trainer.total_training_steps=5", folder=earlier)
    assert list(old.steps) == [1, 2, 3, 4, 5] and old.weights(2).equal(first[1].weights(2))


@pytest.mark.parametrize("named", [False, True])
def test_val_only_prints_its_own_score_and_leaves_the_runs_records_alone(again, first, tiny, named):
    stored = {name: (first[1].folder / name).read_bytes() for name in RECORDS}
    run = again("trainer.val_only=true", *([f"{MODEL}.path={tiny.tied_student}"] if named else []))
    assert {name: (run.folder / name).read_bytes() for name in RECORDS} == stored and len(run.updates) == 4
    student = load_model(tiny.tied_student if named else run.folder / "global_step_4" / "actor" / "huggingface")
    right, (evaluation,) = greedy_loss(student, tiny.teacher, tiny.prompts), (run.folder / "evaluations").iterdir()
    assert RunFolder(evaluation).steps()[0].metrics["val-aux/teacher_kl"] == pytest.approx(right, rel=1e-3)
    assert f"val-aux/teacher_kl: {right:.2f} at step {0 if named else 4}\n" in run.log
    assert f"The report is {evaluation}/report.html" in run.log


def test_the_last_step_is_saved_and_validated_when_filtering_ends_the_epochs_early(train, tiny, tmp_path):
    data = save_prompts(tmp_path / "half.parquet", make_prompts(16) + ["w9 " * 40] * 16)
    files = (f"data.train_files={data}", f"data.val_files={tiny.data}")
    run = train(
        "algorithm=opd", *files, "trainer.total_epochs=1", "trainer.total_training_steps=4", "trainer.test_freq=4"
    )
    assert list(run.steps) == [1, 2] and run.weights(2).isfinite().all() and len(run.curve("val-aux/teacher_kl")) == 1


def test_each_trial_of_a_sweep_runs_in_its_own_folder_also_after_one_has_failed(start):
    run = start("algorithm=opd", f"{ACTOR}.optim.lr=1e-3,1e12,-1,1e-5", "-m").wait(expect_success=False)
    assert "Training has diverged" in run.log and "refuses this run" in run.log
    assert [update.lr for update in run.updates] == [1e-3, 1e12, 1e-5]
    for rate in (1e-3, 1e-5):
        (launch,) = RunFolder(run.folder / f"lr-{rate}").launches()
        assert launch.config["trainer"]["experiment_name"] == f"opd_lr-{rate}"
        assert run.in_subfolder(f"lr-{rate}").weights(1).isfinite().all()
    run.assert_no_process_is_left()


def test_megatron_resumes_on_more_data_parallel_ranks(train, tiny):
    overrides = ("algorithm=opd", "model_engine=megatron", GREEDY, f"{ACTOR}.optim.lr=1e-3", "trainer.save_freq=2")
    whole = train(*overrides, "trainer.total_training_steps=4", simulate=[])
    checkpoint = ("trainer.resume_mode=resume_path", f"trainer.resume_from_path={whole.folder}/global_step_2")
    resumed = train(*overrides, *checkpoint, "trainer.total_training_steps=4", "trainer.n_gpus_per_node=2", simulate=[])
    assert resumed.curve("actor/distillation/loss") == pytest.approx(
        whole.curve("actor/distillation/loss")[2:], rel=1e-4
    )
