"""A sweep and its comparison, and launches from a trial's `config.yaml`: anew, with other settings, and to score."""

import csv
import json
import shutil
from itertools import combinations
from statistics import fmean, stdev

import pytest
import torch

from tests.support import reference
from tests.support.runs import ACTOR, GREEDY, LOSS, TEACHER, Run
from tests.support.tiny_models import CHAT_STOP, load_model, make_prompts, prompt_ids, save_model, save_prompts
from verl_opd.cli.main import main
from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
TRIAL = "loss_mode-reverse_kl_seed-1"
SECRET = "hf_not_a_real_token"
OBJECTIVES, SEEDS = ("reverse_kl", "jsd"), (1, 2, 3)
RECORDS = ("steps.jsonl", "launches.jsonl", "config.yaml", "checkpoints.json", "report.html")


def batch_of(texts):
    return sorted(map(prompt_ids, texts))


def greedy_loss(student, teacher, texts, length):
    episodes = reference.greedy_episodes(student, texts, length, [CHAT_STOP])
    return reference.distillation_step(student, load_model(teacher), episodes)[0]


def validated_prompts(folder):
    """Of the last validation. The dump has the names of the roles around each."""
    rows = map(json.loads, (folder / "validated" / "4.jsonl").read_text().splitlines())
    return sorted(" ".join(row["input"].split()[1:-1]) for row in rows)


@pytest.fixture(scope="module")
def sweep(start, tmp_path_factory):
    """Seed 0 gets a ruinous rate, and then one that is refused. The other trials go four steps into 48 prompts.

    The student is published with dropout, which the references leave out.
    """
    root = tmp_path_factory.mktemp("inputs")
    student = save_model(root / "student", 1, attention_dropout=0.5)
    data = save_prompts(root / "first.parquet", make_prompts(48))
    validation = save_prompts(root / "val.parquet", make_prompts(64, seed=1))
    overrides = ("algorithm=opd", f"actor_rollout_ref.model.path={student}", "+names.api_key=${oc.env:MINE}")
    overrides += ("data.shuffle=true", f"data.train_files={data}", f"data.val_files={validation}")
    overrides += ("data.val_max_samples=5", "trainer.validation_data_dir=${trainer.default_local_dir}/validated")
    overrides += ("trainer.total_training_steps=4", "trainer.save_freq=2", "trainer.test_freq=4", "trainer.quiet=true")
    overrides += (
        "distillation.horizon.start=4",
        "distillation.horizon.fn=adaptive",
        "+distillation.horizon.options.factor=1.1",
    )
    rates = "+rates={reverse_kl_0:1e12,jsd_0:-1}"
    rate = f"{ACTOR}.optim.lr='${{oc.select:rates.${{{LOSS}.loss_mode}}_${{trainer.seed}},1e-2}}'"
    swept = f"{LOSS}.loss_mode={','.join(OBJECTIVES)}", "trainer.seed=0,1,2,3", "-m"
    return start(*overrides, rates, rate, *swept, env={"MINE": SECRET}).wait(expect_success=False, timeout=1800)


@pytest.fixture
def from_config(sweep, warm, tmp_path, request):
    def launch(*changes):
        run = Run(tmp_path / "run", changes, warm, {"MINE": SECRET}, config=sweep.folder / TRIAL / "config.yaml")
        request.addfinalizer(run.kill)
        return run.wait().in_subfolder(TRIAL)

    return launch


@pytest.fixture
def again(sweep, from_config, tmp_path):
    """Launches in a copy of the trial's folder."""
    shutil.copytree(sweep.folder / TRIAL, tmp_path / "run" / TRIAL)
    return lambda *changes: from_config(GREEDY, *changes)


def test_each_trial_of_a_sweep_runs_in_its_own_folder_also_after_one_has_failed(sweep):
    assert "refuses this run" in sweep.log
    assert list(dict.fromkeys(update.lr for update in sweep.updates)) == [1e12, 1e-2]
    (launch,) = RunFolder(sweep.folder / TRIAL).launches()
    assert launch.config["trainer"]["experiment_name"] == f"opd_{TRIAL}"
    assert sweep.in_subfolder(TRIAL).weights(4).isfinite().all()
    sweep.assert_no_process_is_left()


def test_no_file_of_a_run_folder_holds_a_secret(sweep):
    files = [file for file in (sweep.folder / TRIAL).rglob("*") if file.is_file()]
    assert len(files) > 10 and not [file for file in files if SECRET.encode() in file.read_bytes()]


def test_one_seed_gives_the_same_weights_and_others_different_ones_on_the_same_validation(sweep, from_config):
    trials, repeat = [f"loss_mode-reverse_kl_seed-{seed}" for seed in SEEDS], from_config()
    by_seed = [sweep.in_subfolder(trial).weights(4) for trial in trials]
    assert len(repeat.updates) == 4 and torch.equal(repeat.weights(4), by_seed[0])
    assert all((first - second).abs().max() > 1e-3 for first, second in combinations(by_seed, 2))
    prompts = validated_prompts(repeat.records)
    assert len(prompts) == 5 and all(validated_prompts(sweep.folder / trial) == prompts for trial in trials)


def test_compare_gives_each_objective_its_mean_over_the_seeds(sweep, tmp_path, capsys):
    folder, table, page = sweep.folder, tmp_path / "arms.csv", tmp_path / "arms.html"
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
    ruined = sweep.folder / "loss_mode-reverse_kl_seed-0"
    assert "an update left the student with weights" in sweep.log and "Training has diverged" in sweep.log
    assert f"lower {ACTOR}.optim.lr=1e+12" in sweep.log and "failed in rollout" not in sweep.log
    assert not list(ruined.glob("global_step_*/actor")) and "Weights diverged" in write_report([ruined]).read_text()


def test_another_rate_teacher_batch_and_smaller_data_take_effect_with_loader_workers(again, tiny, tmp_path):
    texts = make_prompts(16, seed=3)
    data = save_prompts(tmp_path / "small.parquet", texts)
    changes = (f"{ACTOR}.optim.lr=1e-5", f"{TEACHER}.model_path={tiny.steady_teacher}", f"data.train_files={data}")
    changes += ("data.train_batch_size=4",)
    run = again(*changes, "trainer.total_training_steps=6", "data.shuffle=false", "data.dataloader_num_workers=1")
    assert "resumes    from step 4" in run.log and f"changed    {ACTOR}.optim.lr=1e-05 was 0.01: applied" in run.log
    assert run.updates == [(5, batch_of(texts[:4]), 1e-5), (6, batch_of(texts[4:8]), 1e-5)]
    assert (run.weights(6) - run.weights(4)).abs().max() < 1e-4
    student = load_model(run.records / "global_step_4" / "actor" / "huggingface")
    right = greedy_loss(student, tiny.steady_teacher, texts[:4], length=8)
    assert run.curve("response_length/max") == run.curve("training/horizon") == [4, 5, 6, 7, 8, 9]
    assert run.steps[5].metrics["actor/distillation/loss"] == pytest.approx(right, rel=1e-4)


def test_val_only_prints_its_own_score_and_leaves_the_runs_records_alone(again, sweep, tiny):
    stored = {name: (sweep.folder / TRIAL / name).read_bytes() for name in RECORDS}
    run = again("trainer.val_only=true", "data.max_response_length=20")
    assert {name: (run.records / name).read_bytes() for name in RECORDS} == stored and not run.updates
    student = load_model(run.records / "global_step_4" / "actor" / "huggingface")
    right = greedy_loss(student, tiny.teacher, validated_prompts(sweep.folder / TRIAL), length=20)
    (evaluation,) = (run.records / "evaluations").iterdir()
    assert RunFolder(evaluation).steps()[0].metrics["val-aux/teacher_kl"] == pytest.approx(right, rel=1e-3)
    assert f"val-aux/teacher_kl: {right:.2f} at step 4\n" in run.log
    assert f"The report is {evaluation}/report.html" in run.log
