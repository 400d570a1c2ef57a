"""Runs that stop learning."""

import pytest

from tests.support.runs import ACTOR, ROLLOUT
from verl_opd.report import write_report

pytestmark = pytest.mark.e2e
TWELVE = ("algorithm=opd", "trainer.total_training_steps=12", "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1")


def saved_steps(run):
    return sorted(int(path.parent.name.rpartition("_")[2]) for path in run.folder.glob("global_step_*/actor"))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["dp", "megatron"])
def test_nan_gradients_are_counted_flagged_and_stop_the_run(start, engine):
    options = {"env": {"SPY_NAN_FROM": "3"}, "simulate": ["--bf16"] if engine == "megatron" else None}
    run = start(*TWELVE, f"model_engine={engine}", f"{ACTOR}.optim.lr=1e-2", **options).wait(expect_success=False)
    assert "verl-opd stopped: The last 3 step(s) learnt nothing. In 3 update(s) the gradient was NaN" in run.log
    assert run.curve("training/gradient_steps") == [1, 2, 2, 2, 2]
    assert run.curve("training/updates_not_finite") == [0, 0, 1, 1, 1]
    assert run.curve("training/skipped_updates") == [0, 0, 1, 2, 3]
    # Step 1 holds the last weights that gave a finite gradient.
    assert saved_steps(run) == [1, 2, 3, 4, 5] and run.weights(5).equal(run.weights(2))
    page = write_report([run.folder]).read_text()
    assert "Gradient not finite" in page and "Those updates were skipped" in page and "Skipped updates" in page


@pytest.mark.slow
def test_a_run_whose_every_token_is_rejected_fails_even_if_it_is_short(start):
    correction = "algorithm.rollout_correction.rollout_rs"
    rejection = (f"{correction}=token_k1", f"{correction}_threshold='5_6'", f"{ROLLOUT}.calculate_log_probs=true")
    run = start(*TWELVE, *rejection, "trainer.total_training_steps=2").wait(expect_success=False)
    assert "In 2 update(s) every token was masked" in run.log and run.curve("training/gradient_steps") == [0, 0]
    assert "Every token masked" in write_report([run.folder]).read_text()


@pytest.mark.slow
def test_a_ruinous_rate_is_named_and_the_good_checkpoint_stays(start, train):
    first = train(*TWELVE, "trainer.total_training_steps=2")
    good = first.weights(2)
    run = start(*TWELVE, f"{ACTOR}.optim.lr=1e12", folder=first.folder).wait(expect_success=False)
    assert (
        "At step 3, an update left the student with weights" in run.log and f"lower {ACTOR}.optim.lr=1e+12" in run.log
    )
    assert f"The last checkpoint is {run.folder}/global_step_2; the same command resumes" in run.log
    assert saved_steps(run) == [2] and run.weights(2).equal(good) and "failed in rollout" not in run.log
    assert "Weights diverged" in write_report([run.folder]).read_text()
    mended = train(*TWELVE, "trainer.total_training_steps=3", folder=first.folder)
    assert saved_steps(mended) == [3] and "Weights diverged" not in write_report([run.folder]).read_text()
