"""The run folder and the checkpoint ledger. The literals here are format version 1, which must always open."""

import math

import pytest

from verl_opd.errors import UserError
from verl_opd.runs.checkpoints import CheckpointLedger, Progress
from verl_opd.runs.folder import PositionKL, RunFolder, Sample, Step


def test_version_1_opens(tmp_path):
    (tmp_path / "steps.jsonl").write_text(
        '{"version": 1, "step": 1, "metrics": {"loss": 0.5, "norm": "inf"},'
        ' "position_kl": {"starts": [0], "kl": [1.0]},'
        ' "samples": [{"split": "val", "prompt": "q", "tokens": ["a"], "disagreement": [null], "reward": 1.0}]}\n'
    )
    (tmp_path / "launches.jsonl").write_text(
        '{"version": 1, "time": "t", "step": 0, "versions": {}, "config": {"a": 1}}\n'
    )
    (tmp_path / "checkpoints.json").write_text('{"version": 1, "checkpoints": [{"step": 4, "metrics": {"acc": 0.5}}]}')
    (tmp_path / "opd_progress.json").write_text('{"version": 1, "gradient_steps": 4, "tokens": 90}')
    sample = Sample("val", "q", ["a"], [None], 1.0)
    assert RunFolder(tmp_path).steps() == [Step(1, {"loss": 0.5, "norm": math.inf}, [sample], PositionKL([0], [1.0]))]
    assert RunFolder(tmp_path).launches()[0].config == {"a": 1}
    assert CheckpointLedger(tmp_path).best("acc", 1, lowest=False) == [4]
    assert Progress.load(tmp_path) == Progress(4, 90)


def test_a_later_version_is_refused_by_name(tmp_path):
    (tmp_path / "steps.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(UserError, match=r"format version 2.*Upgrade verl-opd"):
        RunFolder(tmp_path).steps()


def test_a_resume_appends_after_half_a_line_and_replaces_the_steps_that_it_repeats(tmp_path):
    folder = RunFolder(tmp_path)
    for step in (1, 2, 3):
        folder.add_step(Step(step, {"loss": step}, []))
    with open(tmp_path / "steps.jsonl", "a") as file:
        file.write('{"version": 1, "st')
    folder.add_step(Step(1, {"val": 0.5}, []))
    folder.add_step(Step(2, {"loss": 7}, []))
    assert [(step.step, step.metrics) for step in folder.steps()] == [(1, {"loss": 1, "val": 0.5}), (2, {"loss": 7})]


def test_keep_best_spans_resumes_and_deletes_only_what_the_run_wrote(tmp_path):
    (tmp_path / "global_step_99").mkdir()
    for step, accuracy in enumerate([0.2, 0.9, math.nan, 0.5, 0.7, 0.1], start=1):
        ledger = CheckpointLedger(tmp_path)  # as after a resume
        ledger.path(step).mkdir()
        ledger.add(step)
        ledger.note_validation(step, {"acc": accuracy})
        ledger.keep_only(ledger.best("acc", 2, lowest=False))
    assert sorted(path.name for path in tmp_path.glob("global_step_*")) == [
        f"global_step_{step}" for step in (2, 5, 6, 99)
    ]

    fresh = CheckpointLedger(tmp_path)
    fresh.disown_all()
    fresh.add(1)
    fresh.keep_only([])
    assert len(list(tmp_path.glob("global_step_*"))) == 4
