"""Users' own functions and verl's registries through main_ppo."""

import shutil

import pytest
import torch
from transformers import GenerationConfig

from tests.support import own_reference, reference
from tests.support.run_extras import low_words
from tests.support.runs import ACTOR, GREEDY, LOSS, REWARD, ROLLOUT, TEACHER
from tests.support.tiny_models import load_model, make_tokenizer, prompt_ids, save_model, save_prompts

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

MODEL = "actor_rollout_ref.model"
FAILS_HALF_WAY = "+algorithm.token_weight.options.fail_from=0.5"
STOPS = (2, *range(80, 92))


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """With so many stop tokens, its answers have all lengths."""
    folder = save_model(tmp_path_factory.mktemp("models") / "student", seed=1)
    GenerationConfig(eos_token_id=list(STOPS)).save_pretrained(folder)
    return folder


def rewards_of(episodes):
    texts = make_tokenizer().batch_decode([episode.response for episode in episodes], skip_special_tokens=True)
    return torch.tensor([low_words(text) for text in texts])


def assert_four_slots(run, student, teacher):
    episodes = run.first_episodes
    assert len(episodes) == 24 and len({len(episode.response) for episode in episodes}) > 3
    rewards = rewards_of(episodes)
    groups = [rewards[[other.prompt == episode.prompt for other in episodes]] for episode in episodes]
    advantages = [
        float((own - group.mean()) / (group.std() + 1e-6)) for own, group in zip(rewards, groups, strict=True)
    ]
    models = load_model(student), load_model(teacher)
    loss, norm, metrics = own_reference.first_step(*models, episodes, advantages, temperature=0.8, merged=STOPS)
    right = {"loss": loss, "grad_norm": norm} | metrics
    got = {name: run.curve(f"actor/{name}")[0] for name in right}
    print("largest relative error:", max(abs(got[name] / right[name] - 1) for name in right))
    assert got == pytest.approx(right, rel=1e-4)


@pytest.fixture(scope="module")
def two_nodes(start, student, tmp_path_factory):
    """One rank on each node, which works in another folder than the file's. The weight fails on one at step 3."""
    overrides = ("trainer.total_training_steps=4", FAILS_HALF_WAY)
    folder = tmp_path_factory.mktemp("launch")
    shutil.copy(own_reference.FILE, folder / "mine.py")
    overrides += (f"{MODEL}.path={student}", f"{ROLLOUT}.n=3", f"{ROLLOUT}.temperature=0.8", *REWARD)
    run = start(*own_reference.four_slots("mine.py"), *overrides, folder=folder, simulate=["--nodes", "2"])
    return run.wait(expect_success=False)


def test_the_four_slots_on_two_nodes(two_nodes, student, tiny):
    assert_four_slots(two_nodes, student, tiny.teacher)


def test_the_reference_runs_because_a_function_reads_it_and_the_old_pass_does_not(two_nodes):
    assert "loaded and run, for the field ref_log_prob of algorithm.token_advantage.fn=mine.py" in two_nodes.log
    built, step = (
        [("build", name) for name in ("student", "student", "teacher")],
        [("infer", "teacher"), ("infer", "student")],
    )
    assert two_nodes.events == [*built, *[*step, ("update", "student")] * 2, *step]


def test_infinity_at_a_live_token_names_the_function_and_saves_the_last_whole_step(two_nodes):
    named = f"algorithm.token_weight.fn={two_nodes.folder}/mine.py:sure_teacher"
    assert f"verl-opd stopped: {named} returns NaN or infinity" in two_nodes.log
    assert f"Step 2 is saved in {two_nodes.folder}/global_step_2; the same command resumes" in two_nodes.log
    saved = load_model(two_nodes.folder / "global_step_2" / "actor" / "huggingface")
    assert list(two_nodes.steps) == [1, 2] and all(weight.isfinite().all() for weight in saved.parameters())


@pytest.fixture(scope="module")
def registries_run(train, tiny, tmp_path_factory):
    """Four updates a batch, in bypass mode, from an averaged teacher. All answers of the batch are the same."""
    hinted = {"hint": [tiny.prompts[1]] * 8}
    data = save_prompts(tmp_path_factory.mktemp("data") / "same.parquet", tiny.prompts[:1] * 8, **hinted)
    return train(
        "algorithm=dr_grpo",
        f"{MODEL}.external_lib=[engine_spy,own_registrations]",
        "algorithm.adv_estimator=own_estimator",
        "algorithm.teacher_advantage.enabled=true",
        f"{LOSS}.loss_mode=own_sampled",
        f"{ACTOR}.policy_loss.loss_mode=own_policy_loss",
        *(f"{TEACHER}.{key}" for key in ("placement=self", "model_path=null", "ema=0.5", "prompt_key=hint")),
        "trainer.v1.trainer_mode=separate_async",
        "algorithm.rollout_correction.bypass_mode=true",
        f"{ACTOR}.ppo_mini_batch_size=2",
        f"{ACTOR}.optim.lr=1e-3",
        f"{ROLLOUT}.n=1",
        f"data.train_files={data}",
        GREEDY,
        *REWARD,
    )


def test_entries_of_verls_three_registries_train(registries_run):
    reward = float(rewards_of(registries_run.first_episodes).mean())
    assert registries_run.curve("critic/advantages/mean") == pytest.approx([reward - 2])
    assert registries_run.curve("actor/own_policy_loss_ran") == [1] and registries_run.curve(
        "actor/distillation/own_topk"
    ) == [8]
    assert registries_run.events.count(("update", "student")) == 4


def test_in_bypass_mode_the_teacher_term_takes_the_student_from_before_the_updates(registries_run, tiny):
    model, episode = load_model(tiny.student), registries_run.first_episodes[0]
    log_q, log_p = (
        reference.response_logits(model, prompt, episode.response).log_softmax(-1)[
            range(len(episode.response)), episode.response
        ]
        for prompt in (episode.prompt, prompt_ids(tiny.prompts[1]))
    )
    d = (log_p - log_q).mean().item()
    assert registries_run.curve("actor/distillation/teacher_advantage") == pytest.approx([d], rel=1e-4)
    assert registries_run.curve("actor/distillation/sampled_reverse_kl") != pytest.approx([-d], rel=0.01)


def test_an_averaged_teacher_moves_once_a_batch(registries_run, tiny):
    actor = registries_run.folder / "global_step_1" / "actor"
    (file,) = actor.glob("ema_*.pt")
    ends = (load_model(folder).parameters() for folder in (tiny.student, actor / "huggingface"))
    for averaged, before, after in zip(torch.load(file)["shards"], *ends, strict=True):
        torch.testing.assert_close(averaged, (before + after).detach() / 2, atol=1e-6, rtol=0)
