"""A sweep, and launches in the folder of one of its trials: with other settings, and to evaluate."""

import shutil

import pytest

from tests.support import reference
from tests.support.runs import ACTOR, GREEDY, RESPONSE_LENGTH, TEACHER
from tests.support.tiny_models import CHAT_STOP, load_model, make_prompts, prompt_ids, save_prompts
from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
TRIAL = "lr-0.01"
RECORDS = ("steps.jsonl", "launches.jsonl", "config.yaml", "checkpoints.json", "report.html")


def batch_of(texts):
    return sorted(map(prompt_ids, texts))


def greedy_loss(student, teacher, texts, length=RESPONSE_LENGTH):
    episodes = reference.greedy_episodes(student, texts, length, [CHAT_STOP])
    return reference.distillation_step(student, load_model(teacher), episodes)[0]


@pytest.fixture(scope="module")
def sweep(start, tiny, tmp_path_factory):
    """The first rate is ruinous, and the second is refused. The third goes four steps into 48 prompts."""
    data = save_prompts(tmp_path_factory.mktemp("data") / "first.parquet", make_prompts(48))
    overrides = ("algorithm=opd", GREEDY, f"data.train_files={data}", f"data.val_files={tiny.data}")
    overrides += ("trainer.total_training_steps=4", "trainer.save_freq=2", "trainer.test_freq=4", "trainer.quiet=true")
    overrides += (
        "distillation.horizon.start=4",
        "distillation.horizon.fn=adaptive",
        "+distillation.horizon.options.factor=1.1",
    )
    return overrides, start(*overrides, f"{ACTOR}.optim.lr=1e12,-1,1e-2", "-m").wait(expect_success=False)


@pytest.fixture
def again(sweep, train, tmp_path):
    """Launches in a copy of the last trial's folder."""
    overrides, run = sweep
    shutil.copytree(run.folder / TRIAL, tmp_path / "run")
    return lambda *changes: train(*overrides, f"{ACTOR}.optim.lr=1e-2", *changes, folder=tmp_path / "run")


def test_each_trial_of_a_sweep_runs_in_its_own_folder_also_after_one_has_failed(sweep):
    _, run = sweep
    assert "refuses this run" in run.log and list(dict.fromkeys(update.lr for update in run.updates)) == [1e12, 1e-2]
    (launch,) = RunFolder(run.folder / TRIAL).launches()
    assert launch.config["trainer"]["experiment_name"] == f"opd_{TRIAL}"
    assert run.in_subfolder(TRIAL).weights(4).isfinite().all()
    run.assert_no_process_is_left()


def test_a_ruinous_rate_is_named_and_its_weights_are_not_saved(sweep):
    _, run = sweep
    (ruined,) = [folder for folder in run.folder.glob("lr-1*") if folder.is_dir()]
    assert "an update left the student with weights" in run.log and "Training has diverged" in run.log
    assert f"lower {ACTOR}.optim.lr=1e+12" in run.log and "failed in rollout" not in run.log
    assert not list(ruined.glob("global_step_*/actor")) and "Weights diverged" in write_report([ruined]).read_text()


def test_another_rate_teacher_and_smaller_data_take_effect_with_loader_workers(again, tiny, tmp_path):
    texts = make_prompts(16, seed=3)
    data = save_prompts(tmp_path / "small.parquet", texts)
    changes = (f"{ACTOR}.optim.lr=1e-5", f"{TEACHER}.model_path={tiny.steady_teacher}", f"data.train_files={data}")
    run = again(*changes, "trainer.total_training_steps=6", "data.dataloader_num_workers=1")
    assert "resumes    from step 4" in run.log and f"changed    {ACTOR}.optim.lr=1e-05 was 0.01: applied" in run.log
    assert run.updates == [(5, batch_of(texts[:8]), 1e-5), (6, batch_of(texts[8:]), 1e-5)]
    assert (run.weights(6) - run.weights(4)).abs().max() < 1e-4
    student = load_model(run.folder / "global_step_4" / "actor" / "huggingface")
    right = greedy_loss(student, tiny.steady_teacher, texts[:8], length=8)
    assert run.curve("response_length/max") == run.curve("training/horizon") == [4, 5, 6, 7, 8, 9]
    assert run.steps[5].metrics["actor/distillation/loss"] == pytest.approx(right, rel=1e-4)


def test_val_only_prints_its_own_score_and_leaves_the_runs_records_alone(again, sweep, tiny):
    stored = {name: (sweep[1].folder / TRIAL / name).read_bytes() for name in RECORDS}
    run = again("trainer.val_only=true")
    assert {name: (run.folder / name).read_bytes() for name in RECORDS} == stored and not run.updates
    student = load_model(run.folder / "global_step_4" / "actor" / "huggingface")
    right, (evaluation,) = greedy_loss(student, tiny.teacher, tiny.prompts), (run.folder / "evaluations").iterdir()
    assert RunFolder(evaluation).steps()[0].metrics["val-aux/teacher_kl"] == pytest.approx(right, rel=1e-3)
    assert f"val-aux/teacher_kl: {right:.2f} at step 4\n" in run.log
    assert f"The report is {evaluation}/report.html" in run.log
