"""What is resumed, and which checkpoints stay."""

import json

import pytest

from tests.support.reactions import MODES, at, kill, send_signal, setting
from verl_opd.config.spec import KeepBest
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.states import KLScale, Progress, RunState
from verl_opd.runs.versioned import Damaged


def scoring(*scores):
    return lambda host, event: setting(validation_score=lambda step: scores[step - 1])(host)


def best(count, **of_spec):
    return {
        "save_freq": 1,
        "test_freq": 1,
        "of_spec": {"keep_best": KeepBest(count, "val-core/score", False)} | of_spec,
    }


def test_the_best_and_the_latest_stay(launch):
    assert launch(react=scoring(1, 9, 8, 2, 3), total_training_steps=5, **best(2)).kept == [2, 3, 5]


def test_scores_of_other_settings_are_not_ranked_with_the_new_ones(launch):
    scores = scoring(8, 9, 1, 3, 2, 0, 0)
    first = launch(react=scores, total_training_steps=2, **best(2))
    second = launch(after=first, react=scores, total_training_steps=7, **best(2, max_response_length=99))
    assert second.kept == CheckpointLedger(second.spec.run_folder).steps == [1, 2, 4, 5, 7]


def test_a_metric_that_no_validation_gives_stops_the_run_with_its_step_saved(launch):
    host = launch(save_freq=1, test_freq=1, of_spec={"keep_best": KeepBest(1, "val-core/scor", False)})
    assert "Choose from " in str(host.error) and host.kept == [1] and list(host.logged) == [1]


@pytest.mark.parametrize("keep", [1, 2])
def test_a_whole_checkpoint_exists_at_every_moment_and_at_most_one_too_many(launch, keep):
    counts = []
    look = lambda host, event: counts.append(len(list(host.spec.run_folder.glob("*/actor/fsdp_config.json"))))  # noqa: E731
    host = launch(react=look, save_freq=1, total_training_steps=5, of_spec={"keep_latest": {"actor": keep}})
    assert set(counts[counts.index(1) :]) == {1, 2} and host.kept == [4, 5][-keep:]


def test_the_last_step_is_saved_and_validated_when_the_epochs_end_early(launch):
    host = launch(prompts=24, total_epochs=1, total_training_steps=10, test_freq=2)
    assert host.kept == [2, 3] and host.curve("val-core/score") == [2, 3]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change", [{"new_data": True}, {"prompts": 56}])
def test_new_data_is_read_from_its_start_with_no_old_prompt_in_flight(launch, mode, change):
    stopped = launch(*MODES[mode], react=at("wait", 3, send_signal))
    resumed = launch(*MODES[mode], after=stopped, **change)
    assert [prompt for batch in resumed.weights for prompt, _ in batch] == [*range(16), *range(16)]


def test_new_data_that_ends_before_the_checkpoint_is_refused_before_anything_is_loaded(launch):
    resumed = launch(after=launch(), prompts=16, total_epochs=1)
    assert "on the new data it ends at step 2" in str(resumed.error) and resumed.events == []


def test_a_damaged_checkpoint_is_made_again_from_the_same_prompts(launch):
    whole = launch()
    (whole.spec.run_folder / "global_step_4" / "opd_kl_scale.json").write_text('{"version": 1, "factor": "big"}')
    again = launch(after=whole)
    assert again.resumed_from == 2 and again.weights == whole.weights


def test_val_only_scores_the_checkpoint_and_leaves_the_run_alone(launch, tmp_path):
    run = launch(*MODES["colocate_async"], react=at("send", 2, kill))
    files = lambda: {path: path.read_bytes() for path in run.spec.run_folder.rglob("*") if path.is_file()}  # noqa: E731
    before, apart = files(), {"evaluation_folder": tmp_path / "evaluation"}
    scored = launch(*MODES["colocate_async"], after=run, val_only=True, val_before_train=True, of_spec=apart)
    assert scored.error is None and scored.curve("val-core/score") == [2] and "dispatch" not in scored.events
    assert files() == before


def test_all_state_comes_back_and_a_missing_file_costs_only_its_own(tmp_path):
    state = RunState(Progress(3, 50, 1), KLScale(1.5))
    state.save(tmp_path)
    (loaded := RunState()).load(tmp_path)
    assert loaded == state
    (tmp_path / "opd_kl_scale.json").unlink()
    (loaded := RunState()).load(tmp_path)
    assert loaded == RunState(Progress(3, 50, 1))
    (tmp_path / "opd_progress.json").write_text(json.dumps({"version": 1, "tokens": "many"}))
    with pytest.raises(Damaged, match=r"opd_progress\.json is damaged .* then start from 0"):
        RunState().load(tmp_path)
