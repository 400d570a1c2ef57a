"""What happens in a run that nothing disturbs, and in which order."""

import pytest

from tests.support.reactions import GIVEN, MODES, at, kill, send_signal
from tests.support.runs import ACTOR, ROLLOUT, SUPPORT
from verl_opd.config.lookups import TEACHER_KL_METRIC

OWN = f"{SUPPORT}/own_objectives.py"
RECOMPUTED = "algorithm.force_on_policy_ratio=false"
ALL_GIVEN, HALF_GIVEN = f"{GIVEN}.share=1", f"{GIVEN}.share=0.5"


def updates_and_sends(host):
    return "".join({"update": "U", "send": "s"}.get(event, "") for event in host.events)


def test_a_step_with_a_save_and_a_validation(launch):
    host = launch(total_training_steps=1, test_freq=1)
    assert ", ".join(host.events) == (
        "send, dispatch, wait, rest, balance, score, advantages, update, updated, take updates, describe, "
        "save weights, save data, save tracker, saved, send, "
        "dispatch validation, wait, rest, score, compare, send, describe, metrics, log"
    )
    assert host.logged[1][TEACHER_KL_METRIC] == 1 / 2 and host.logged[1]["training/tokens"] == 24
    assert [sample.split for sample in host.steps[1].samples] == ["val", "train"]
    assert host.steps[1].metrics == host.logged[1]


@pytest.mark.parametrize(
    ("overrides", "passes"),
    [
        ((), []),
        (MODES["colocate_async"], []),
        ((*MODES["colocate_async"], RECOMPUTED), ["old pass"]),
        ((RECOMPUTED, f"{ACTOR}.use_kl_loss=true"), ["old pass", "reference pass"]),
        ((RECOMPUTED, f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=0"), ["old pass"]),
        ((RECOMPUTED, f"{ACTOR}.use_kl_loss=true", ALL_GIVEN, f"{GIVEN}.steps=2"), []),
        ((RECOMPUTED, HALF_GIVEN), ["old pass"]),
        ((RECOMPUTED, ALL_GIVEN, f"algorithm.token_loss.fn={OWN}:clipped_ratio"), ["old pass"]),
        (("algorithm=opd_pg", "algorithm.rollout_correction.bypass_mode=true"), ["bypass"]),
    ],
)
def test_only_the_passes_that_are_needed_run(launch, overrides, passes):
    events = launch(*overrides, total_training_steps=1).events
    assert events[events.index("score") + 1 : events.index("advantages")] == passes


def test_a_given_batch_keeps_the_old_policy_for_the_steps_later_batches(launch):
    host = launch(*MODES["separate_async"], RECOMPUTED, ALL_GIVEN, f"{GIVEN}.steps=1", total_training_steps=2)
    passes = [event for event in host.events if event in ("keep old policy", "old pass", "update")]
    assert passes == ["keep old policy", "update", "update", *["old pass", "update"] * 2]


def test_each_update_knows_where_it_is(launch):
    host = launch(*MODES["separate_async"], total_training_steps=4, total_epochs=1, prompts=16)
    assert [(info.progress, info.ends_batch) for info in host.infos] == [(0, 0), (0, 1), (0.25, 0), (0.25, 1)]


def test_the_mean_reward_is_of_the_rows_that_have_one(launch):
    metrics = launch(total_training_steps=1).logged[1]
    assert [metrics[f"critic/score/{name}"] for name in ("min", "mean", "max")] == [0, 3.5, 7]
    trained_on = launch("algorithm=opd_grpo", f"{ROLLOUT}.n=2", total_training_steps=1).logged[1]
    assert trained_on["critic/score/mean"] == -1  # the host's own


@pytest.mark.parametrize(
    ("mode", "sends"), [("sync", "sUUsUsUs"), ("colocate_async", "sUsUsUsUs"), ("separate_async", "sUUsUUsUUsUUs")]
)
def test_engines_get_weights_only_when_a_prompt_needs_them(launch, mode, sends):
    """The async modes send step 3's prompts as step 2 begins."""
    host = launch(*MODES[mode], ALL_GIVEN, f"{GIVEN}.steps=2")
    assert updates_and_sends(host) == sends
    assert host.curve("off_policy/share") == [1, 1, 0, 0] and max(host.staleness) == (mode != "sync")
    assert host.curve("response_length/mean") == [3, 3] and len(host.curve("critic/score/mean")) == 2
    assert host.said.count("The given answers end with step 2") == 1


def test_a_validation_amid_given_steps_wakes_them_and_lets_them_rest_again(launch):
    assert updates_and_sends(launch(ALL_GIVEN, test_freq=3)) == "sUUUsUs"


def test_they_are_awake_around_a_profiled_step(launch):
    assert updates_and_sends(launch(ALL_GIVEN, "global_profiler.steps=[3]")) == "sUUsUsU"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_mixture_resumed_around_its_end_is_the_unbroken_one(launch, mode, stop):
    overrides = (*MODES[mode], HALF_GIVEN, f"{GIVEN}.steps=2")
    whole, stopped = launch(*overrides), launch(*overrides, react=at("log", stop, send_signal))
    resumed = launch(*overrides, after=stopped)
    assert resumed.resumed_from == stop and resumed.weights == whole.weights
    shares = resumed.curve("off_policy/share")
    assert shares == whole.curve("off_policy/share") and 0 < sum(shares[:2]) < 2 and shares[2:] == [0, 0]


@pytest.mark.parametrize(("ahead", "sent"), [(0, 32), (0.5, 36), (2, 48)])
def test_a_resume_is_as_far_ahead_as_an_unbroken_run(launch, ahead, sent):
    overrides = (*MODES["colocate_async"], f"trainer.v1.colocate_async.num_warmup_batches={ahead}")
    for event, fault in (("wait", send_signal), ("log", send_signal), ("wait", kill)):
        stopped = launch(*overrides, react=at(event, 3, fault))
        assert launch(*overrides, after=stopped).position == launch(*overrides).position == sent
