"""What earlier releases stored still resumes, reports and evaluates, and its keys and metrics still exist.

Each archive in released/ holds tiny models, prompts, and the folder of two steps of a release: format_1 is e4169bf's.
b0331f3's also has the scores of `keep_best` and of `eval`. Its paths were made relative, and nothing else is rewritten.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from tests.support.checkpoints import COMMAND_OF_B0331F3, files_in
from tests.support.configs import config_with, leaves
from tests.support.exports import answers_elsewhere, assert_is_public, export, greedy_answers
from tests.support.runs import LOSS, TEACHER, Run, launch_environment, require_isolation
from tests.support.tiny_models import CHAT_STOP, load_model, make_prompts
from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder
from verl_opd.runs.scores import evaluations_in

pytestmark = pytest.mark.e2e

# FSDP2's shards pickle torch's private classes, which differ between 2.13 and the 2.11 of verl's GPU pins.
E4169BF = "format_1.tar.gz" if torch.__version__ >= "2.13" else "format_1_torch_2.11.tar.gz"
B0331F3 = "b0331f3.tar.gz"
needs_its_torch = pytest.mark.skipif(torch.__version__ < "2.13", reason="b0331f3's shards are of torch 2.13")
FOLDERS = {E4169BF: "run", B0331F3: "checkpoints/verl_opd/opd"}
# Steps 3 and 4 of an unbroken run of that release.
UNBROKEN = {
    E4169BF: {
        "actor/loss": [7.488425, 7.349199],
        "actor/grad_norm": [13.937223, 14.361841],
        "actor/distillation/loss": [0.1601629, 0.1550368],
        "val-aux/teacher_kl": [0.5965687],
        "training/tokens": [235, 315],
    },
    B0331F3: {
        "actor/loss": [0.5556009, 0.5738019],
        "actor/grad_norm": [0.1464645, 0.2445496],
        "val-aux/teacher_kl": [0.5339718, 0.5334264],
        "val-core/words/acc/mean@1": [0.6375, 0.65],
        "training/tokens": [231, 311],
    },
}
TRAIN, EVAL = ("-m", "verl.trainer.main_ppo"), (str(Path(sys.executable).with_name("verl-opd")), "eval")


def unpacked(archive, folder):
    shutil.unpack_archive(Path(__file__).parent / "released" / archive, folder)
    return folder / FOLDERS[archive]


def typed(warm, folder, *arguments, status=0):
    """Unlike the other tests' launches, it names no run folder. Gives what was printed."""
    require_isolation()
    command = [*warm, *arguments, f"ray_kwargs.ray_init.runtime_env.py_executable='{shlex.join(warm)}'"]
    done = subprocess.run(command, cwd=folder, env=launch_environment(), capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout + done.stderr


def steps_in(folder):
    return sorted(int(path.name.rpartition("_")[2]) for path in folder.glob("global_step_*"))


def assert_goes_on_unbroken(archive, folder, tokens):
    steps = RunFolder(folder).steps()
    assert [step.step for step in steps] == [1, 2, 3, 4]
    for metric, values in UNBROKEN[archive].items():
        curve = [step.metrics[metric] for step in steps[2:] if metric in step.metrics]
        assert curve == pytest.approx(values, rel=1e-4), metric
    assert f">{tokens}<" in write_report([folder]).read_text()
    return steps[1].metrics.keys() - steps[3].metrics.keys()


@needs_its_torch
def test_the_command_of_b0331f3_goes_on_and_another_experiment_is_refused(warm, tmp_path):
    folder, command = unpacked(B0331F3, tmp_path), (*TRAIN, *COMMAND_OF_B0331F3, "trainer.total_training_steps=4")
    stored = files_in(folder)
    log = typed(warm, tmp_path, *command, f"{TEACHER}.model_path=student", status=1)
    assert "holds another experiment" in log and "ray init" not in log and files_in(folder) == stored

    typed(warm, tmp_path, *command)
    no_longer_logged = assert_goes_on_unbroken(B0331F3, folder, tokens=311)
    assert not no_longer_logged and len(evaluations_in(folder)) == 1
    assert steps_in(folder) == [3, 4] and not (folder / "earlier").exists()  # its scores were ranked with the new ones


@pytest.mark.slow
def test_e4169bf_goes_on_from_its_stored_config(warm, tmp_path):
    """That has none of the later keys."""
    folder = unpacked(E4169BF, tmp_path)
    overrides = ("trainer.default_local_dir=run", "trainer.total_training_steps=4", f"{LOSS}.tail=auto")
    run = Run(tmp_path, overrides, warm, config=folder / "config.yaml").wait()
    no_longer_logged = assert_goes_on_unbroken(E4169BF, folder, tokens=315)
    assert all(re.search("reward|score", name) for name in no_longer_logged)  # its prompts have no answers
    assert run.events.count(("update", "student")) == 2
    assert "tail       bucket: the checkpoint was trained with it" in run.log
    assert f"changed    {LOSS}.tail" not in run.log


@pytest.mark.slow
def test_eval_gives_b0331f3s_checkpoints_the_scores_that_it_gave(warm, tmp_path):
    folder = unpacked(B0331F3, tmp_path)
    typed(warm, tmp_path, *EVAL, *COMMAND_OF_B0331F3)
    stored, now = (
        {model.name: model.metrics["val-core/words/acc/mean@1"] for model in evaluation.models}
        for evaluation in evaluations_in(folder)
    )
    assert list(now) == ["base", "teacher_model", "global_step_1", "global_step_2"] and now == pytest.approx(stored)


@pytest.mark.slow
def test_eval_scores_e4169bfs_checkpoint(warm, tmp_path):
    """Its prompts have no answers, so the other archive lends its validation."""
    unpacked(B0331F3, tmp_path)
    folder = unpacked(E4169BF, tmp_path)
    stored = f"--config-path={folder}", "--config-name=config", "trainer.default_local_dir=run"
    scoring = "data.val_files=val.parquet", "reward.custom_reward_function.path=reward.py"
    typed(warm, tmp_path, *EVAL, "--json", "scores.json", *stored, *scoring)
    found = json.loads((tmp_path / "scores.json").read_text())
    scores = {name: metrics["val-core/words/acc/mean@1"] for name, metrics in found.items()}
    assert list(scores) == ["base", "teacher_model", "global_step_2"] and scores["global_step_2"] > 0
    assert [scores["base"], scores["teacher_model"]] == pytest.approx([0.4625, 0.3625])


@pytest.mark.parametrize(("archive", "preset"), [(E4169BF, "opd_pg"), (B0331F3, "opd")])
def test_every_key_still_exists(tmp_path, archive, preset):
    (launch,) = RunFolder(unpacked(archive, tmp_path)).launches()
    config = OmegaConf.to_container(config_with(f"algorithm={preset}", "hardware=cpu"), resolve=True)
    # A launch adds these.
    stored = {key for key in leaves(launch.config) if not key.startswith(("verl_opd.", "ray_kwargs."))}
    assert stored - set(leaves(config)) == set()


@pytest.mark.parametrize(("archive", "shown"), [(E4169BF, (">jsd<", ">160<")), (B0331F3, (">151<", "teacher_model"))])
def test_it_reports_as_it_was_stored(tmp_path, archive, shown):
    page = write_report([unpacked(archive, tmp_path)]).read_text()
    assert all(text in page for text in ("Validation KL to the teacher", *shown))


@pytest.mark.slow
def test_each_exports_and_loses_verls_pad_token(tmp_path, monkeypatch):
    exports, right, prompts = [], [], make_prompts(4)
    for archive in (E4169BF, B0331F3):
        folder = unpacked(archive, tmp_path / archive)
        monkeypatch.chdir(tmp_path / archive)
        stored, saved = files_in(folder), load_model(folder / "global_step_2" / "actor" / "huggingface")
        exports.append(export(folder, tmp_path / "exports" / archive))
        right.append(greedy_answers(saved, prompts, [CHAT_STOP]))
        assert [model.get_input_embeddings().padding_idx for model in (saved, load_model(exports[-1]))] == [3, None]
        assert files_in(folder) == stored
    assert answers_elsewhere(exports, prompts) == right
    assert_is_public(tmp_path / "exports", tmp_path, "is_local")
    older, newer = ((folder / "README.md").read_text() for folder in exports)
    assert "loss_mode=jsd" in older and "(also its training data)" in older and "val-core" not in older
    assert "`val-core/words/acc/mean@1`: 0.6125" in newer and "`words`: 0.6125" in newer and "0.525" not in newer
