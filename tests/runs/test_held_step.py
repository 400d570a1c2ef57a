"""The record of a step that was saved, by a run that was killed before it logged that step."""

import pytest

from verl_opd.runs.folder import RunFolder, Step


@pytest.fixture
def killed(tmp_path):
    folder = RunFolder(tmp_path)
    folder.add_step(Step(1, {"loss": 0.5}, []))
    folder.hold_step(Step(2, {"loss": 0.25}, []))
    return folder


def test_a_resume_from_that_step_records_it_once_beside_its_validation(killed):
    killed.add_step(Step(2, {"score": 1.0}, []))
    for _ in range(2):
        killed.settle_held_step(resumed_step=2)
    assert [step.metrics for step in killed.steps()] == [{"loss": 0.5}, {"loss": 0.25, "score": 1.0}]
    assert len(killed.steps_path.read_text().splitlines()) == 3


@pytest.mark.parametrize("resumed_step", [1, None])
def test_any_other_start_drops_it(killed, resumed_step):
    killed.settle_held_step(resumed_step)
    killed.settle_held_step(resumed_step=2)
    assert [step.step for step in killed.steps()] == [1]
