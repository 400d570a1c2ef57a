"""Which checkpoints `keep_best` deletes. tests/guards/test_resume.py has the settings that make scores differ."""

import math

import pytest

from tests.support.checkpoints import write_checkpoint
from verl_opd.config.comparable_scores import conditions_of, spare_steps
from verl_opd.config.spec import KeepBest
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.folder import RunFolder
from verl_opd.runs.resume import Origin


def config(val_files="a", test_freq=1, count=2, **trainer):
    return {
        "data": {"val_files": val_files},
        "trainer": {"test_freq": test_freq, "keep_best": {"count": count}, **trainer},
    }


def train(folder, scores, config, as_released=False):
    """A step for each score, where None is no validation. Gives the steps that are left."""
    for score in scores:
        step = (CheckpointLedger(folder).latest or 0) + 1
        Origin(config).save(write_checkpoint(folder, step))
        ledger = CheckpointLedger(folder)  # as after a resume
        if score is not None:
            ledger.note_validation(step, {"acc": score}, None if as_released else conditions_of(config))
        ledger.delete(spare_steps(ledger, KeepBest(2, "acc", lowest=False), conditions_of(config)))
    return sorted(int(path.name.rpartition("_")[2]) for path in folder.glob("global_step_*"))


def test_the_best_and_the_latest_stay_and_so_does_what_the_run_did_not_write(tmp_path):
    (tmp_path / "global_step_99").mkdir()
    assert train(tmp_path, [0.2, 0.9, 0.7, 0.5, 0.7, 0.1], config()) == [2, 5, 6, 99]


@pytest.mark.parametrize("failed", [math.nan, math.inf, None])
def test_no_checkpoint_is_deleted_that_could_not_be_ranked(tmp_path, failed):
    assert train(tmp_path, [failed] * 3, config()) == [1, 2, 3]
    assert train(tmp_path, [0.3, 0.2, 0.1, 0.4], config()) == [1, 2, 3, 4, 7]


def test_saves_between_validations_go_unless_the_metric_fails_or_they_precede_keep_best(tmp_path):
    assert train(tmp_path, [None], config(test_freq=2, count=None)) == [1]
    assert train(tmp_path, [0.1, None, 0.2, None], config(test_freq=2)) == [1, 2, 4, 5]
    assert train(tmp_path, [math.nan, None, math.nan], config(test_freq=2)) == [1, 2, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("as_released", [False, True])
def test_only_comparable_scores_are_ranked(tmp_path, as_released):
    assert train(tmp_path, [0.5, 0.6], config("easy"), as_released) == [1, 2]
    assert train(tmp_path, [0.2, 0.3, 0.1, 0.0], config("hard")) == [1, 2, 3, 4, 6]
    assert train(tmp_path, [0.7], config("easy")) == [2, 3, 4, 6, 7]


def test_a_released_score_that_a_resume_may_have_replaced_is_not_ranked(tmp_path):
    train(tmp_path, [0.5, 0.1], config("easy"), as_released=True)
    RunFolder(tmp_path).add_launch(2, {}, config("hard", val_before_train=True))
    assert train(tmp_path, [0.7, 0.8], config("easy")) == [2, 3, 4]


def test_a_checkpoint_that_was_removed_takes_no_place_among_the_best(tmp_path):
    train(tmp_path, [0.9, 0.8], config())
    (tmp_path / "global_step_1").rename(tmp_path / "mine")
    assert train(tmp_path, [0.2, 0.1], config()) == [2, 3, 4]
