"""A sweep and its comparison, and launches like one of its trials: anew, with other settings, and to evaluate."""

import csv
import json
import shutil
from itertools import combinations
from statistics import fmean, stdev

import pytest
import torch

from tests.support import reference
from tests.support.runs import ACTOR, GREEDY, LOSS, RESPONSE_LENGTH, TEACHER
from tests.support.tiny_models import CHAT_STOP, load_model, make_prompts, prompt_ids, save_prompts
from verl_opd.cli.main import main
from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
TRIAL = "loss_mode-reverse_kl_seed-1"
AS_THE_TRIAL = (f"{ACTOR}.optim.lr=1e-2", "trainer.seed=1")
OBJECTIVES, SEEDS = ("reverse_kl", "jsd"), (1, 2, 3)
RECORDS = ("steps.jsonl", "launches.jsonl", "config.yaml", "checkpoints.json", "report.html")


def batch_of(texts):
    return sorted(map(prompt_ids, texts))


def greedy_loss(student, teacher, texts, length=RESPONSE_LENGTH):
    episodes = reference.greedy_episodes(student, texts, length, [CHAT_STOP])
    return reference.distillation_step(student, load_model(teacher), episodes)[0]


@pytest.fixture(scope="module")
def sweep(start, tiny, tmp_path_factory):
    """Seed 0 gets a ruinous rate, and then one that is refused. The other trials go four steps into 48 prompts."""
    data = save_prompts(tmp_path_factory.mktemp("data") / "first.parquet", make_prompts(48))
    overrides = ("algorithm=opd", "data.shuffle=true", f"data.train_files={data}", f"data.val_files={tiny.data}")
    overrides += ("trainer.total_training_steps=4", "trainer.save_freq=2", "trainer.test_freq=4", "trainer.quiet=true")
    overrides += (
        "distillation.horizon.start=4",
        "distillation.horizon.fn=adaptive",
        "+distillation.horizon.options.factor=1.1",
    )
    rates = "+rates={reverse_kl_0:1e12,jsd_0:-1}"
    rate = f"{ACTOR}.optim.lr='${{oc.select:rates.${{{LOSS}.loss_mode}}_${{trainer.seed}},1e-2}}'"
    swept = f"{LOSS}.loss_mode={','.join(OBJECTIVES)}", "trainer.seed=0,1,2,3", "-m"
    return overrides, start(*overrides, rates, rate, *swept).wait(expect_success=False, timeout=1800)


@pytest.fixture
def again(sweep, train, tmp_path):
    """Launches in a copy of the last trial's folder."""
    overrides, run = sweep
    shutil.copytree(run.folder / TRIAL, tmp_path / "run")
    return lambda *changes: train(*overrides, *AS_THE_TRIAL, GREEDY, *changes, folder=tmp_path / "run")


def test_each_trial_of_a_sweep_runs_in_its_own_folder_also_after_one_has_failed(sweep):
    _, run = sweep
    assert "refuses this run" in run.log and list(dict.fromkeys(update.lr for update in run.updates)) == [1e12, 1e-2]
    (launch,) = RunFolder(run.folder / TRIAL).launches()
    assert launch.config["trainer"]["experiment_name"] == f"opd_{TRIAL}"
    assert run.in_subfolder(TRIAL).weights(4).isfinite().all()
    run.assert_no_process_is_left()


def test_one_seed_gives_the_same_weights_and_two_seeds_give_different_ones(sweep, train):
    overrides, run = sweep
    by_seed = [run.in_subfolder(f"loss_mode-reverse_kl_seed-{seed}").weights(4) for seed in SEEDS]
    assert torch.equal(train(*overrides, *AS_THE_TRIAL).weights(4), by_seed[0])
    assert all((first - second).abs().max() > 1e-3 for first, second in combinations(by_seed, 2))


def test_compare_gives_each_objective_its_mean_over_the_seeds(sweep, tmp_path, capsys):
    folder, table, page = sweep[1].folder, tmp_path / "arms.csv", tmp_path / "arms.html"
    assert main(["compare", str(folder), "--csv", str(table), "--html", str(page)]) == 0
    rows = {row["arm"]: row for row in csv.DictReader(table.read_text().splitlines())}
    assert set(rows) == {f"distillation_loss.loss_mode={objective}" for objective in OBJECTIVES}
    for objective in OBJECTIVES:
        files = [folder / f"loss_mode-{objective}_seed-{seed}" / "steps.jsonl" for seed in SEEDS]
        last = [json.loads(file.read_text().splitlines()[-1])["metrics"]["val-aux/teacher_kl"] for file in files]
        mean, half = fmean(last), 4.302653 * stdev(last) / 3**0.5
        found = [
            float(rows[f"distillation_loss.loss_mode={objective}"][column])
            for column in ("seeds", "mean", "low", "high")
        ]
        assert found == pytest.approx([3, mean, mean - half, mean + half]) and half > 0
    printed = capsys.readouterr().out
    assert "reverse_kl_seed-0 is unfinished: it diverged" in printed and "were validated" not in printed
    assert all(f"val-aux/teacher_kl by {axis}" in page.read_text() for axis in ("sampled tokens", "device hours"))


def test_a_ruinous_rate_is_named_and_its_weights_are_not_saved(sweep):
    _, run = sweep
    ruined = run.folder / "loss_mode-reverse_kl_seed-0"
    assert "an update left the student with weights" in run.log and "Training has diverged" in run.log
    assert f"lower {ACTOR}.optim.lr=1e+12" in run.log and "failed in rollout" not in run.log
    assert not list(ruined.glob("global_step_*/actor")) and "Weights diverged" in write_report([ruined]).read_text()


def test_another_rate_teacher_and_smaller_data_take_effect_with_loader_workers(again, tiny, tmp_path):
    texts = make_prompts(16, seed=3)
    data = save_prompts(tmp_path / "small.parquet", texts)
    changes = (f"{ACTOR}.optim.lr=1e-5", f"{TEACHER}.model_path={tiny.steady_teacher}", f"data.train_files={data}")
    run = again(*changes, "trainer.total_training_steps=6", "data.shuffle=false", "data.dataloader_num_workers=1")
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
