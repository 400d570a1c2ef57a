"""Users' own functions, the built-ins and verl's registries through main_ppo."""

import shutil

import pytest
import torch
from transformers import GenerationConfig

from tests.support import own_reference, reference
from tests.support.run_extras import low_words
from tests.support.runs import ACTOR, GREEDY, LOSS, REWARD, ROLLOUT, TEACHER
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import load_model, make_tokenizer, prompt_ids, save_model, save_prompts

pytestmark = pytest.mark.e2e

MODEL = "actor_rollout_ref.model"
FAILS_HALF_WAY = "+algorithm.token_weight.options.fail_from=0.5"
STOPS = (2, *range(80, 92))


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """With so many stop tokens, its answers have all lengths."""
    folder = save_model(tmp_path_factory.mktemp("models") / "student", seed=1)
    GenerationConfig(eos_token_id=list(STOPS)).save_pretrained(folder)
    return folder


def launch_four_slots(start, student, folder, *overrides, simulate):
    shutil.copy(own_reference.FILE, folder / "mine.py")
    sampling = (f"{MODEL}.path={student}", f"{ROLLOUT}.n=3", f"{ROLLOUT}.temperature=0.8", *REWARD)
    return start(*own_reference.four_slots("mine.py"), *sampling, *overrides, folder=folder, simulate=simulate)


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
    return launch_four_slots(start, student, folder, *overrides, simulate=["--nodes", "2"]).wait(expect_success=False)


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


@pytest.mark.slow
@pytest.mark.parametrize("layout", [None, "tensor_model", "context"])
def test_the_four_slots_on_two_ranks(start, student, tiny, tmp_path, layout):
    engine = ("model_engine=megatron", f"{ACTOR}.megatron.{layout}_parallel_size=2") if layout else ()
    overrides = ("trainer.n_gpus_per_node=2", "trainer.total_training_steps=2", FAILS_HALF_WAY, *engine)
    run = launch_four_slots(start, student, tmp_path, *overrides, simulate=[] if layout else None)
    assert_four_slots(run.wait(expect_success=False), student, tiny.teacher)
    assert "sure_teacher returns NaN or infinity" in run.log and "Step 1 is saved in" in run.log


@pytest.mark.slow
def test_a_file_that_a_node_cannot_see_stops_the_run_before_any_model_is_built(start, tmp_path):
    shutil.copy(own_reference.FILE, tmp_path / "mine.py")
    # Another folder for each process, as a local disk is on each node.
    own = "algorithm.token_weight.fn=/proc/self/cwd/mine.py:sure_teacher"
    run = start("algorithm=opd", own, folder=tmp_path, simulate=["--nodes", "2"]).wait(expect_success=False)
    assert f"verl-opd stopped: {own} cannot be loaded" in run.log and not (run.folder / "events.jsonl").exists()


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


@pytest.mark.slow
def test_entries_of_verls_three_registries_train(registries_run):
    reward = float(rewards_of(registries_run.first_episodes).mean())
    assert registries_run.curve("critic/advantages/mean") == pytest.approx([reward - 2])
    assert registries_run.curve("actor/own_policy_loss_ran") == [1] and registries_run.curve(
        "actor/distillation/own_topk"
    ) == [8]
    assert registries_run.events.count(("update", "student")) == 4


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_averaged_teacher_moves_once_a_batch(registries_run, tiny):
    actor = registries_run.folder / "global_step_1" / "actor"
    (file,) = actor.glob("ema_*.pt")
    ends = (load_model(folder).parameters() for folder in (tiny.student, actor / "huggingface"))
    for averaged, before, after in zip(torch.load(file)["shards"], *ends, strict=True):
        torch.testing.assert_close(averaged, (before + after).detach() / 2, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("divergence", "others", "mode"),
    [
        ("skew_forward_kl", "token_advantage.fn=exopd", "sync"),
        ("skew_reverse_kl", "token_advantage.fn=rlsd", "colocate_async"),
        ("adaptive_kl", "token_advantage.fn=iw_opd", "separate_async"),
        ("total_variation", "token_loss.fn=sdar", "sync"),
        ("clipped_forward_kl", "token_advantage.fn=exopd", "separate_async"),
    ],
)
def test_the_built_ins_learn_from_a_server_in_every_mode(train, tiny, divergence, others, mode):
    with serve_model(tiny.steady_teacher) as server:
        run = train(
            "algorithm=opd_grpo",
            f"{LOSS}.loss_mode={divergence}",
            f"algorithm.{others}",
            f"trainer.v1.trainer_mode={mode}",
            *(f"{TEACHER}.{key}" for key in (f"model_path={tiny.steady_teacher}", f"url={server.url}")),
            *(f"{ROLLOUT}.n=4", f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.optim.lr=3e-3"),
            "trainer.total_training_steps=8",
            *REWARD,
        )
    kl = run.curve("actor/distillation/topk_reverse_kl")
    assert kl[-1] < kl[0] and len(run.curve(f"actor/distillation/{others.partition('.')[0]}")) == 8
    assert [name for event, name in run.events if event == "build"] == ["student"] * (1 + ("exopd" in others))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "separate_async"])
def test_a_fault_after_some_updates_of_a_batch_says_what_the_checkpoint_holds(start, tmp_path, mode):
    source = "import itertools, torch\ncalls = itertools.count(1)\ndef late(mask):\n"
    source += "    return mask / (next(calls) != 4 or not torch.distributed.is_initialized())\n"  # not in the guards
    (tmp_path / "late.py").write_text(source)
    overrides = ("algorithm=opd", "algorithm.token_weight.fn=late.py:late", f"{ACTOR}.ppo_mini_batch_size=4")
    overrides += ("trainer.total_training_steps=3", f"trainer.v1.trainer_mode={mode}")
    run = start(*overrides, folder=tmp_path).wait(expect_success=False)
    assert "global_step_1, with the 1 update(s) that step 2 had made before it failed" in run.log
