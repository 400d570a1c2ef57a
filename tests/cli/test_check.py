"""`verl-opd check` takes what main_ppo takes, and both work with a primary config of the user's."""

import subprocess
import sys

import pytest

from tests.support.runs import ACTOR, TEACHER, TINY
from verl_opd.cli.main import main

MINE = (
    "defaults: [ppo_trainer, _self_]\nhydra: {searchpath: ['pkg://verl.trainer.config']}\ndata: {train_batch_size: 4}\n"
)


@pytest.fixture
def check(tiny, tmp_path, monkeypatch, capsys):
    (tmp_path / "conf/recipe").mkdir(parents=True)
    (tmp_path / "conf/mine.yaml").write_text(MINE)
    recipe = "# @package _global_\ndefaults:\n  - override /algorithm: opd_pg\n  - override /hardware: cpu\n"
    (tmp_path / "conf/recipe/mine.yaml").write_text(recipe)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    models = f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}"

    def check(*arguments):
        status = main(["check", *arguments, *TINY[1:], *models, f"data.train_files={tiny.data}"])
        return status, "".join(capsys.readouterr())

    return check


@pytest.mark.parametrize("flag", [["--config-dir", "conf"], ["-cd=conf"]])
def test_a_recipe_in_a_folder_of_the_users(check, flag):
    status, plan = check("data.train_batch_size=8", *flag, "recipe=mine")
    assert status == 0 and "plan for algorithm=opd_pg" in plan


def test_a_primary_config_of_the_users(check, tmp_path):
    status, plan = check(f"--config-path={tmp_path}/conf", "--config-name", "mine", "algorithm=opd", "hardware=cpu")
    assert status == 0 and "4 prompts × 1 sample" in plan and "on 1 CPU rank" in plan


def test_each_trial_of_a_sweep(check):
    status, plans = check("-m", "algorithm=opd", "hardware=cpu", "data.train_batch_size=2,4", f"{ACTOR}.optim.lr=1e-5")
    assert status == 0 and "2 prompts" in plans and "4 prompts" in plans


@pytest.mark.parametrize(("flag", "message"), [("--cfg=job", "--cfg is no part"), ("-cd=nowhere", "is not a folder")])
def test_other_flags_are_refused(check, flag, message):
    status, error = check(flag, "algorithm=opd")
    assert status == 1 and message in error


def test_main_ppo_gives_a_primary_config_of_the_users_its_presets_and_warns_of_no_accelerator(check, tmp_path):
    command = [sys.executable, "-m", "verl.trainer.main_ppo", f"--config-path={tmp_path}/conf", "--config-name=mine"]
    done = subprocess.run([*command, "recipe=demo", "--cfg=job"], capture_output=True, text=True)
    assert all(line in done.stdout for line in ("preset: opd", "train_batch_size: 4", "param_dtype: fp32")), done.stderr
    assert "accelerator" not in done.stderr and "Platform" not in done.stderr
