"""The lock, which checkpoint a folder resumes from, and whose records it holds."""

import errno
import fcntl
import itertools
import os
import random
import shutil
import subprocess
import sys

import pytest

from tests.support.checkpoints import files_in, write_checkpoint
from verl_opd.errors import UserError
from verl_opd.integration.launch.sweep import trial_name
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.fingerprint import fingerprint
from verl_opd.runs.folder import RunFolder, Step
from verl_opd.runs.history import make_way, open_evaluation, open_run
from verl_opd.runs.lock import is_in_use, locked
from verl_opd.runs.resume import Checkpoint, Parts, finished_checkpoints, newest_whole
from verl_opd.runs.scores import Evaluation, ModelScores, evaluations_in

HOLDER = """
import pathlib, sys
from verl_opd.runs.lock import locked
with locked(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


def resumed_step(folder):
    checkpoint, _ = newest_whole(folder, Parts())
    return checkpoint and checkpoint.step


def test_a_live_run_blocks_its_folder_and_a_killed_one_does_not(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n" and is_in_use(tmp_path)
        with pytest.raises(UserError, match="Another run is using"), locked(tmp_path):
            pass
        holder.kill()
    assert not is_in_use(tmp_path)
    with locked(tmp_path):
        assert is_in_use(tmp_path)


def test_a_file_system_without_locks_still_has_one_run_at_a_time(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr("verl_opd.runs.lock._BEAT_SECONDS", 0.2)
    (tmp_path / ".heartbeat").write_text("of a run that was killed")
    with locked(tmp_path), pytest.raises(UserError, match="Another run is using"), locked(tmp_path):
        pass
    assert not (tmp_path / ".heartbeat").exists()


def steps_in(folder):
    return sorted(each.step for each in finished_checkpoints(CheckpointLedger(folder)))


@pytest.mark.parametrize("seed", range(20))
def test_the_last_whole_save_is_resumed_and_none_is_lost_whatever_came_before(tmp_path, seed):
    """Saves, kills in a save, deletions, fresh starts and going back, against a plain list."""
    rng, whole, written = random.Random(seed), [], 0
    open_run(tmp_path, None)
    for _ in range(25):
        event = rng.choice(["save", "save", "save", "killed in a save", "delete", "fresh", "back"])
        step = (whole[-1] if whole else 0) + rng.randint(1, 3)
        if "save" in event:
            make_way(CheckpointLedger(tmp_path), step)
            if event == "save":
                write_checkpoint(tmp_path, step, rng.choice(["fsdp2", "megatron"]))
                whole.append(step)
                written += 1
            else:
                (tmp_path / f"global_step_{step}" / "actor").mkdir(parents=True)
                open_run(tmp_path, newest_whole(tmp_path, Parts())[0])
        elif event == "fresh":
            open_run(tmp_path, None)
            whole = []
        elif whole and event == "delete":
            shutil.rmtree(tmp_path / f"global_step_{whole.pop(rng.randrange(len(whole)))}")
            written -= 1
        elif whole:
            whole = whole[: rng.randrange(len(whole)) + 1]
            open_run(tmp_path, Checkpoint(tmp_path / f"global_step_{whole[-1]}"))
        assert resumed_step(tmp_path) == (whole[-1] if whole else None)
        assert len(whole) + sum(len(steps_in(each)) for each in tmp_path.glob("earlier/*")) == written
        assert len(list(tmp_path.rglob("global_step_*"))) == written


def test_without_a_ledger_verls_tracker_decides(tmp_path):
    for step in (2, 10, 12):
        write_checkpoint(tmp_path, step, listed=False)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("10")
    assert resumed_step(tmp_path) == 10
    shutil.rmtree(tmp_path / "global_step_10" / "actor")  # as verl prunes
    assert resumed_step(tmp_path) == 2
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("")
    assert resumed_step(tmp_path) == 12


def used(folder):
    """A run of three checkpoints, each with its scores."""
    RunFolder(folder).add_launch(0, {}, {})
    (folder / "config.yaml").write_text("old: true")
    for step in (2, 4, 6):
        RunFolder(folder).add_step(Step(step, {"loss": 1.0}, []))
        write_checkpoint(folder, step)
        Evaluation({}, [ModelScores(f"global_step_{step}", False, {}, {})]).save(folder)
    return folder


@pytest.mark.parametrize("start", ["fresh", "elsewhere", "copied in"])
def test_a_new_run_sets_the_old_one_aside_and_a_resume_keeps_it(tmp_path, start):
    folder = used(tmp_path / "run")
    before = files_in(folder)
    open_run(folder, Checkpoint(folder / "global_step_6"))
    assert files_in(folder) == before

    other = write_checkpoint(tmp_path / "other", 3)
    if start == "copied in":
        other = other.rename(folder / other.name)
    open_run(folder, None if start == "fresh" else Checkpoint(other))
    (earlier,) = (folder / "earlier").iterdir()
    assert RunFolder(folder).steps() == [] and steps_in(folder) == [3] * (start == "copied in") and other.exists()
    assert files_in(earlier) == before and resumed_step(earlier) == 6


def test_going_back_sets_the_later_steps_aside_with_their_records(tmp_path):
    open_run(used(tmp_path), Checkpoint(tmp_path / "global_step_2"))
    (earlier,) = (tmp_path / "earlier").iterdir()
    assert steps_in(tmp_path) == [2] and steps_in(earlier) == [4, 6] and resumed_step(earlier) == 6
    assert RunFolder(earlier).steps() == RunFolder(tmp_path).steps() and (earlier / "config.yaml").exists()
    assert [len(evaluations_in(each)) for each in (tmp_path, earlier)] == [1, 2]


def test_checkpoints_that_the_run_did_not_write_are_set_aside_too(tmp_path):
    folder = used(tmp_path / "run")
    for step in (1, 8):
        write_checkpoint(tmp_path / "other", step).rename(folder / f"global_step_{step}")
    write_checkpoint(tmp_path / "other", 9)
    (folder / "global_step_9").symlink_to("../other/global_step_9")
    open_run(folder, Checkpoint(folder / "global_step_6"))
    (earlier,) = (folder / "earlier").iterdir()
    assert steps_in(earlier) == [8, 9] and not RunFolder(earlier).steps() and (folder / "global_step_1").exists()

    write_checkpoint(tmp_path / "other", 10).rename(folder / "global_step_10")  # while it runs
    make_way(CheckpointLedger(folder), 10)
    assert [len(steps_in(each)) for each in sorted((folder / "earlier").iterdir())] == [2, 1]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("step", [None, 2], ids=["fresh", "back"])
def test_a_kill_at_any_point_of_a_move_leaves_the_old_run_or_the_new_one(tmp_path, monkeypatch, step):
    def launch(folder, changes_allowed):
        def counted(change):
            return lambda *arguments: change(*arguments) if next(count) < changes_allowed else kill()

        def kill():
            raise Killed

        count = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, counted(getattr(os, name)))
            open_run(folder, step and Checkpoint(folder / f"global_step_{step}"))

    outcomes = []
    for changes_allowed in itertools.count():
        folder = used(tmp_path / str(changes_allowed))
        try:
            launch(folder, changes_allowed)
            break
        except Killed:
            outcomes.append(resumed_step(folder))
        open_run(folder, newest_whole(folder, Parts())[0])  # the next launch, with resume_mode=auto
        assert resumed_step(folder) == outcomes[-1]
        runs = [each for each in (folder, *folder.glob("earlier/*")) if steps_in(each)]
        assert sorted(each for run in runs for each in steps_in(run)) == [2, 4, 6]
        assert all(len(RunFolder(run).steps()) == 3 and len(evaluations_in(run)) == len(steps_in(run)) for run in runs)
    assert set(outcomes) == {6, step} and len(outcomes) > 5


def test_evaluations_of_the_same_second_get_a_folder_each(tmp_path):
    assert len({open_evaluation(tmp_path) for _ in range(5)}) == 5


def test_the_latest_few_are_kept_across_resumes(tmp_path):
    write_checkpoint(tmp_path, 1, listed=False)
    for step in (2, 4, 6, 8):
        write_checkpoint(tmp_path, step)
    CheckpointLedger(tmp_path).keep_latest("actor", 2)
    assert sorted(path.parent.name[-1] for path in tmp_path.glob("*/actor")) == ["1", "6", "8"]


@pytest.mark.parametrize("size", [1, 100, 3_000_000])
def test_a_fingerprint_follows_the_content(tmp_path, size):
    content = random.Random(size).randbytes(size)
    changed = [content, content + b"\0", bytes([content[0] ^ 1]) + content[1:], content[:-1] + bytes([content[-1] ^ 2])]
    paths = [tmp_path / str(number) for number in range(5)]
    for path, each in zip(paths, [content, *changed], strict=True):
        path.write_bytes(each)
    first, copy, *others = (fingerprint([str(path)]) for path in paths)
    assert first == copy and len({first, *others}) == 4
    assert fingerprint([]) is None and fingerprint([str(paths[0]), "hdfs://elsewhere"]) is None


def test_a_trials_name_is_one_plain_folder_and_differs_with_its_values():
    assert trial_name({"a.optim.lr": "1e-05", "algorithm": "opd_pg"}) == "lr-1e-05_algorithm-opd_pg"
    values = ["a/b", "a-b", "a b", "../..", "[1,2]", "${x}", "x" * 300 + "1", "1" + "x" * 300, "2" + "x" * 300]
    names = [trial_name({"model.path": value}) for value in values]
    assert len(set(names)) == len(values) and all(len(name) < 120 and not set(name) & set("/=, $") for name in names)
