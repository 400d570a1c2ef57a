"""Which checkpoint is exported, and that the folder is whole or as it was."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.support.saved_runs import DEFAULTS, SavedRun
from tests.support.tiny_models import load_model
from verl_opd.errors import UserError
from verl_opd.export import shards
from verl_opd.export.choice import choose
from verl_opd.export.command import Request, export
from verl_opd.export.destination import filled_when_whole
from verl_opd.runs.checkpoints import CheckpointLedger

KL, ACCURACY = "val-aux/teacher_kl", "val-core/math/acc/mean@1"
CHOSEN = "on these same prompts"


def keeping(metric):
    return "trainer.keep_best.count=3", f"trainer.keep_best.metric={metric}"


@pytest.mark.parametrize(("overrides", "step"), [(keeping(KL), 1), (keeping(ACCURACY), 2), ((), 3)])
def test_the_best_or_the_last_of_a_moved_run_with_its_own_scores_alone(tiny, tmp_path, overrides, step):
    run = SavedRun(tmp_path, tiny.student, *overrides)
    scores = {1: {KL: 0.111, ACCURACY: 0.444}, 2: {KL: 0.222, ACCURACY: 0.666}, 3: {KL: 0.333, ACCURACY: 0.555}}
    heads = {number: load_model(run.save(number, each)).lm_head.weight for number, each in scores.items()}
    run.folder = run.folder.rename(tmp_path / "moved")
    assert f"Exported global_step_{step}," in run.export()
    assert torch.equal(load_model(run.out).lm_head.weight, heads[step])
    assert [number for number, each in scores.items() for value in each.values() if str(value) in run.card] == [
        step
    ] * 2
    assert (CHOSEN in run.card) == bool(overrides)


def test_scores_on_other_prompts_are_not_ranked_and_half_a_save_is_not_taken(tiny, tmp_path):
    run = SavedRun(tmp_path, tiny.student, *keeping(KL))
    run.save(1, {KL: 0.1})
    run.launch(1, "data.val_files=/data/harder.parquet")
    run.save(2, {KL: 0.5}), run.save(3, {KL: 0.6}), run.save(4)
    (run.folder / "global_step_5" / "actor").mkdir(parents=True)
    assert choose(run.folder, None).checkpoint.step == 2
    assert [choose(run.folder, step).chosen_by for step in (3, 4)] == [KL, None]
    with pytest.raises(UserError, match=r"no checkpoint of step 5\. Choose --step from 1, 2, 3, 4"):
        choose(run.folder, 5)
    with pytest.raises(UserError, match=f"Pass {run.folder} with --step 2"):
        choose(run.folder / "global_step_2", None)
    with pytest.raises(UserError, match=f"holds no finished checkpoint.*such as {run.folder}"):
        choose(tmp_path, None)


@pytest.fixture(scope="module")
def whole_run(tiny, tmp_path_factory):
    run = SavedRun(tmp_path_factory.mktemp("whole"), tiny.student)
    run.save(1, weights=False), run.save(2), run.save(3)
    return run.folder


@pytest.fixture
def attempt(whole_run, tmp_path):
    run = shutil.copytree(whole_run, tmp_path / "run")
    return lambda folder, step=2: export(Request(run, folder, step), DEFAULTS)


def test_only_an_empty_folder_is_filled(attempt, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / ".mine").write_text("kept")
    for taken, said in ((folder, "is not empty: it holds .mine"), (folder / ".mine", "is not a folder")):
        with pytest.raises(UserError, match=said):
            attempt(taken)
    assert (folder / ".mine").read_text() == "kept" and len(os.listdir(folder)) == 1
    (folder / ".mine").unlink()
    with filled_when_whole(folder), pytest.raises(UserError, match="an export that is running, or was killed"):
        attempt(folder)
    with pytest.raises(UserError, match=r"saved without hf_model.*model_merger merge --backend fsdp"):
        attempt(folder, step=1)
    with pytest.raises(UserError, match="inside the checkpoint"):
        attempt(tmp_path / "run" / "global_step_2" / "model")
    (tmp_path / "link").symlink_to(folder)
    attempt(tmp_path / "link")
    assert (folder / "README.md").exists()


def full_disk(run):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("happens", "error", "said"),
    [
        (full_disk, UserError, "No space left"),
        (lambda run: signal.raise_signal(signal.SIGINT), SystemExit, "130"),
        (lambda run: signal.raise_signal(signal.SIGTERM), SystemExit, "143"),
        (lambda run: CheckpointLedger(run).delete([2]), UserError, "deleted or replaced"),
    ],
)
def test_nothing_is_left_when_it_ends_between_two_shards(attempt, tmp_path, monkeypatch, happens, error, said):
    save = shards.save_file
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(shards, "save_file", lambda *given, **named: (save(*given, **named), happens(tmp_path / "run")))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(error, match=said):
            attempt(tmp_path / "new" / "model")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert os.listdir(tmp_path) == ["run"]


def test_a_failure_while_the_files_move_in_takes_them_out_again(tmp_path, monkeypatch):
    rename = Path.rename
    monkeypatch.setattr(Path, "rename", lambda path, to: full_disk(0) if path.stem == "config" else rename(path, to))
    with pytest.raises(OSError, match="No space"), filled_when_whole(tmp_path) as draft:
        for name in ("config.json", "model.safetensors"):
            (draft / name).touch()
    assert os.listdir(tmp_path) == []


def test_a_cut_file_is_named(attempt, tmp_path):
    os.truncate(tmp_path / "run/global_step_2/actor/huggingface/model.safetensors", 100_000)
    with pytest.raises(UserError, match=r"cut or damaged model\.safetensors"):
        attempt(tmp_path / "model")
    assert os.listdir(tmp_path) == ["run"]
