"""Why a run stops, and what it then says and leaves."""

from collections import Counter

import pytest

from tests.support.fake_host import weights_in
from tests.support.reactions import MODES, at, crash, each_of, hang_a_server, refuse, send_signal, setting
from tests.support.runs import ROLLOUT, SUPPORT
from verl_opd.runs.learning import RuinedWeights, Updates
from verl_opd.training.reports import ENVIRONMENT_TIMEOUTS, REWARD_FAILURES, TEACHER_FAILURES

GRPO = ("algorithm=opd_grpo", f"{ROLLOUT}.n=2")
WEIGHTED = f"algorithm.token_weight.fn={SUPPORT}/own_objectives.py:half_where_given"


def from_step(step, **counts):
    return at("update", step, setting(outcome=Updates(**counts)))


def ruin(host):
    raise RuinedWeights("an update left the student with weights that are NaN")


@pytest.mark.parametrize("mode", MODES)
def test_a_signal_does_not_wait_for_the_rollouts(launch, mode):
    host = launch(*MODES[mode], react=at("wait", 2, lambda host: (hang_a_server(host), send_signal(host))))
    assert str(host.error).startswith("It received SIGTERM.\nStep 1 is saved in ")
    assert str(host.error).endswith("global_step_1; the same command resumes from it.")


def test_a_signal_between_steps_sends_no_more_prompts(launch):
    host = launch(react=at("log", 1, send_signal))
    assert host.events.count("dispatch") == 1 and host.kept == [1]


@pytest.mark.parametrize("mode", MODES)
def test_a_signal_in_a_validation_keeps_the_step_and_its_record(launch, mode):
    keys = {"test_freq": 1, "save_freq": -1, "total_training_steps": 3}
    stopped = launch(*MODES[mode], react=at("dispatch validation", 2, send_signal), **keys)
    assert "Step 2 is saved" in stopped.said and list(stopped.logged) == [1, 2]
    assert stopped.curve("val-core/score") == [1] and len(stopped.curve("response_length/mean")) == 2
    resumed = launch(*MODES[mode], after=stopped, val_before_train=True, **keys)
    assert resumed.curve("val-core/score") == [1, 2, 3] and len(resumed.curve("actor/loss")) == 3


@pytest.mark.parametrize("fault", [crash, refuse])
def test_a_fault_after_some_updates_says_what_the_checkpoint_holds(launch, fault):
    host = launch(react=at("updated", 2, fault))
    assert "global_step_1, with the 1 update(s) that step 2 had made before it failed" in host.said


def test_without_automatic_resumes_it_names_the_key(launch):
    host = launch("trainer.resume_mode=disable", react=at("log", 1, send_signal))
    assert "the same command with trainer.resume_mode=auto resumes" in host.said


def test_a_dead_rollout_engine_costs_no_checkpoint(launch):
    assert launch(
        react=each_of(at("wait", 2, crash), at("rest", 2, lambda host: (setting(is_awake=False)(host), crash(host))))
    ).kept == [1]


def test_gradients_that_are_not_finite_are_counted_and_stop_the_run_with_older_checkpoints_kept(launch):
    host = launch(
        react=from_step(3, not_finite=1), total_training_steps=9, save_freq=1, of_spec={"keep_latest": {"actor": 1}}
    )
    assert host.curve("training/gradient_steps") == [1, 2, 2, 2, 2]
    assert host.curve("training/updates_not_finite") == [0, 0, 1, 1, 1]
    assert host.curve("training/skipped_updates") == [0, 0, 1, 2, 3]
    assert "In 3 update(s) the gradient was NaN" in str(host.error) and host.kept == [1, 2, 3, 4, 5]


def test_a_short_run_whose_every_token_is_masked_fails(launch):
    host = launch(react=from_step(1, all_masked=1), total_training_steps=2)
    assert "In 2 update(s) every token was masked" in str(host.error)
    assert host.curve("training/gradient_steps") == [0, 0]


def test_tied_rewards_are_a_warning_and_a_weight_of_0_is_a_stop(launch):
    ties = each_of(from_step(1, zero_gradient=1), at("wait", 1, setting(rewards_are_equal=True)))
    tied = launch(*GRPO, WEIGHTED, react=ties)
    assert tied.error is None and tied.said.count("Warning: The last 3 step(s) learnt nothing") == 1
    assert "had equal rewards" in tied.said and tied.curve("training/updates_zero_gradient") == [1] * 4
    weightless = launch(*GRPO, WEIGHTED, react=from_step(1, zero_gradient=1))
    assert "tokens' weights" in str(weightless.error) and list(weightless.steps) == [1, 2, 3]


def test_ruined_weights_are_not_saved_and_the_good_checkpoint_stays(launch):
    one = {"of_spec": {"keep_latest": {"actor": 1}}}
    first = launch(total_training_steps=2, **one)
    ruined = launch(after=first, react=at("updated", 3, ruin), **one)
    assert str(ruined.error).startswith("At step 3, an update left the student with weights that are NaN. Training")
    assert "The last checkpoint is " in str(ruined.error) and "global_step_2; the same command" in str(ruined.error)
    assert ruined.kept == [2] and weights_in(ruined.spec.run_folder / "global_step_2") == first.weights
    assert ruined.curve("training/weights_diverged") == [0, 0, 1]
    mended = launch(after=ruined, total_training_steps=3, **one)
    assert mended.kept == [3] and mended.curve("training/weights_diverged") == [0, 0, 0]


@pytest.mark.parametrize(
    ("step", "text"), [(1, "No update has been made"), (2, "has no checkpoint yet"), (3, "global_step_2 already holds")]
)
def test_weights_that_are_found_ruined_before_an_update(launch, step, text):
    assert text in str(launch(react=at("update", step, ruin)).error)


@pytest.mark.parametrize(
    ("failures", "text"),
    [
        ({TEACHER_FAILURES: 7}, "Of 8 samples, 7 got no scores from the teacher, which is more than"),
        ({REWARD_FAILURES: 2}, "Of 8 samples, 2 got no reward, which is more than"),
        ({ENVIRONMENT_TIMEOUTS: 8}, "None of 8 episodes came to its end"),
    ],
)
def test_too_many_failed_rows_stop_it_before_they_are_learnt(launch, failures, text):
    host = launch(react=at("wait", 2, setting(failures=Counter(failures))))
    assert str(host.error).startswith(text) and "Step 1 is saved" in host.said and len(host.weights) == 1


def test_failures_that_come_with_the_last_rollout_are_seen_too(launch, monkeypatch):
    monkeypatch.setattr("verl_opd.training.rollout_watch._SECONDS_BETWEEN_LOOKS", 1e9)
    host = launch(react=at("wait", 2, setting(failures=Counter({TEACHER_FAILURES: 7}))))
    assert "7 got no scores" in host.said and len(host.weights) == 1


def test_a_broken_teacher_is_named_before_the_update(launch):
    host = launch(react=at("score", 2, setting(broken_teachers={0: "NaN"})))
    assert str(host.error).startswith("The output of the teacher teacher_model") and len(host.weights) == 1


def test_a_short_outage_is_told_and_waited_out(launch):
    comes_back = lambda host, event: host.silence > 200 and setting(server_hangs=False)(host)  # noqa: E731
    host = launch(react=each_of(at("wait", 2, hang_a_server), comes_back))
    assert host.error is None and host.weights == launch().weights
    assert "At 600 s the run saves and stops" in host.said and "The wait for the teacher is over" in host.said


def test_a_workers_last_warning_is_shown_when_the_run_fails(launch):
    host = launch(react=at("update", 1, lambda host: (host.warnings.append("Too hot."), crash(host))))
    assert "Warning: Too hot." in host.said
