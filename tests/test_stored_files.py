"""Run folders, ledgers and prepared data. The literals here are format version 1, which must always open."""

import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verl_opd.data.convert import prepare
from verl_opd.data.records import Columns
from verl_opd.errors import UserError
from verl_opd.runs.checkpoints import CheckpointLedger, Entry
from verl_opd.runs.folder import PositionKL, RunFolder, Sample, Step
from verl_opd.runs.states import Progress, RunState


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
    assert CheckpointLedger(tmp_path).entries == [Entry(4, {"acc": 0.5})]
    (state := RunState()).load(tmp_path)
    assert state == RunState(Progress(4, 90))


def test_prepared_data_of_version_1_comes_through_prepare_unchanged_and_stays_held_out(tmp_path):
    turns = [{"role": role, "content": role.title()} for role in ("system", "user", "assistant", "user", "assistant")]
    row = {
        "prompt": turns[:-1],
        "data_source": "default",
        "reward_model": {"style": "rule", "ground_truth": "007"},
        "extra_info": {"index": 0},
        "response": turns,
    }
    stored = tmp_path / "old.val.parquet"
    pq.write_table(pa.Table.from_pylist([row], metadata={"verl_opd.format_version": "1"}), stored)
    prepare(str(stored), tmp_path / "new.parquet", Columns())
    assert pq.read_table(tmp_path / "new.parquet").equals(pq.read_table(stored))
    with pytest.raises(UserError, match="is also in"):
        prepare(str(tmp_path / "new.parquet"), tmp_path / "old.parquet", Columns())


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
