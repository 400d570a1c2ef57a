"""Every placement of a teacher, and what a failing one does to a run."""

import zlib

import pytest
import torch

from tests.support import reference
from tests.support.runs import ACTOR, GREEDY, LOSS, RESPONSE_LENGTH, ROLLOUT, TEACHER
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import CHAT_STOP, load_model, make_prompts, prompt_ids, save_prompts
from verl_opd.teachers.probe import PROBE_IDS

pytestmark = pytest.mark.e2e
REQUESTS = "distillation.teacher_requests"


def greedy_episodes(student, prompts):
    return reference.greedy_episodes(student, prompts, RESPONSE_LENGTH, [CHAT_STOP])


def added(name, **keys):
    return [f"+distillation.teacher_models.{name}.{key}={value}" for key, value in keys.items()]


@pytest.mark.slow
def test_mixed_placements_are_routed_retried_and_agree_with_the_reference(train, tiny, tmp_path):
    routes = ["near", "pooled", "far", "far", "far", "far", "pooled", "near"]
    hints = make_prompts(8, seed=5)
    data = save_prompts(tmp_path / "routed.parquet", tiny.prompts, data_source=routes, hint=hints)
    faults = iter(["503", "hang_up", "short"])

    def misbehave(ids, attempt):
        return next(faults, None) if ids != PROBE_IDS and attempt == 0 else None

    with serve_model(tiny.teacher, misbehave=misbehave) as server:
        run = train(
            "algorithm=opd",
            f"data.train_files={data}",
            f"{TEACHER}.key=near",
            *added("pooled", model_path=tiny.tied_student, placement="pool"),
            *added("far", model_path=tiny.teacher, url=server.url, prompt_key="hint"),
            "trainer.n_gpus_per_node=2",
            f"{ROLLOUT}.temperature=0.7",  # servers are untempered, so everything is compared at 1
            GREEDY,
            env={"VERL_OPD_TEACHER_API_KEY": "secret-4711"},
        )
    student = load_model(tiny.student)
    episodes = greedy_episodes(student, tiny.prompts)
    for episode, route, hint in zip(episodes, routes, hints, strict=True):
        episode.teacher_prompt = prompt_ids(hint) if route == "far" else None
    teachers = [load_model(tiny.tied_student if route == "pooled" else tiny.teacher) for route in routes]
    assert run.first_step == pytest.approx(reference.distillation_step(student, teachers, episodes), rel=1e-4)
    pooled, _ = reference.distillation_step(student, teachers[1], [episodes[1], episodes[6]])
    assert run.curve("teacher/pooled/topk_reverse_kl") == pytest.approx([pooled], rel=1e-4)
    assert run.curve("training/teacher_retries") == [3] and run.curve("training/teacher_failures") == [0]
    assert not any(b"secret-4711" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())


def test_failed_samples_are_masked_and_too_many_stop_the_run_with_a_checkpoint(start, tiny, tmp_path):
    prompts = tiny.prompts + make_prompts(8, seed=9)
    data = save_prompts(tmp_path / "two_steps.parquet", prompts)
    failing = {0: "stall", **dict(enumerate(["null", "empty", "short", "503", "hang_up", "nan", "400"], start=8))}

    def misbehave(ids, attempt):
        return next(
            (
                fault
                for row, fault in failing.items()
                if ids[: len(prompt_ids(prompts[row]))] == prompt_ids(prompts[row])
            ),
            None,
        )

    with serve_model(tiny.teacher, misbehave=misbehave, kind="sglang") as server:
        limits = (f"{REQUESTS}.retries=1", f"{REQUESTS}.timeout=3", f"{REQUESTS}.max_failed_share=0.8")
        overrides = ("algorithm=opd", f"data.train_files={data}", f"{TEACHER}.url={server.url}", *limits, GREEDY)
        run = start(*overrides, "trainer.total_training_steps=2").wait(expect_success=False)
    student = load_model(tiny.student)
    right = reference.distillation_step(student, load_model(tiny.teacher), greedy_episodes(student, tiny.prompts[1:]))
    assert run.first_step == pytest.approx(right, rel=1e-4)
    assert run.curve("training/teacher_failures") == [1]
    assert "verl-opd stopped: Of 8 samples, 7 got no scores from the teacher" in run.log
    assert f"Step 1 is saved in {run.folder / 'global_step_1'}" in run.log
    assert (run.folder / "latest_checkpointed_iteration.txt").read_text() == "1"
    assert torch.load(run.folder / "global_step_1" / "data.pt", weights_only=False)["_num_yielded"] == 1


@pytest.mark.slow
def test_impossible_tokens_are_bounded_and_a_uniform_teacher_stops_the_run(start, tiny):
    def misbehave(ids, attempt):
        scored = sum(request != PROBE_IDS for request in server.requests)
        return None if ids == PROBE_IDS else "minus_9999" if scored <= 8 else "uniform"

    with serve_model(tiny.teacher, misbehave=misbehave) as server:
        overrides = ("algorithm=opd_pg", f"{TEACHER}.url={server.url}", "trainer.total_training_steps=2")
        run = start(*overrides).wait(expect_success=False)
    assert run.curve("actor/distillation/clamped_share")[0] == pytest.approx(8 / run.curve("training/tokens")[0])
    assert run.first_step[0] < 30
    assert "verl-opd stopped: The output of the teacher teacher_model" in run.log and "is uniform" in run.log


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_async_modes_take_every_placement(train, tiny, tmp_path, mode):
    data = save_prompts(tmp_path / "routed.parquet", tiny.prompts, data_source=["near", "pooled", "far", "own"] * 2)
    with serve_model(
        tiny.teacher, misbehave=lambda ids, attempt: "503" if not attempt and zlib.crc32(bytes(ids)) % 3 == 0 else None
    ) as server:
        run = train(
            "algorithm=opd",
            f"trainer.v1.trainer_mode={mode}",
            f"data.train_files={data}",
            f"{TEACHER}.key=near",
            *added("pooled", model_path=tiny.steady_teacher, placement="pool"),
            *added("far", model_path=tiny.teacher, url=server.url),
            *added("own", placement="self", ema=0.5),
            f"{LOSS}.loss_mode=forward_kl",
            f"{ROLLOUT}.n=4",
            f"{ACTOR}.optim.lr=3e-3",
            "trainer.total_training_steps=8",
        )
    assert all(max(run.curve(f"teacher/{name}/token_share")) > 0 for name in ("teacher_model", "pooled", "far", "own"))
    pooled = run.curve("teacher/pooled/topk_reverse_kl")
    assert pooled[-1] < pooled[0] and sum(run.curve("training/teacher_failures")) == 0


@pytest.mark.slow
def test_an_async_run_that_its_teacher_stopped_resumes_with_fresh_scores(start, train, tiny):
    def misbehave(ids, attempt):
        scored = sum(request != PROBE_IDS for request in server.requests)
        return "400" if broken and ids != PROBE_IDS and scored > 16 else None

    with serve_model(tiny.teacher, misbehave=misbehave) as server:
        overrides = ("algorithm=opd", "trainer.v1.trainer_mode=separate_async", "actor_rollout_ref.hybrid_engine=false")
        overrides += (f"{TEACHER}.url={server.url}", f"{ACTOR}.ppo_mini_batch_size=4", "trainer.total_training_steps=4")
        broken = True
        stopped = start(*overrides).wait(expect_success=False)
        assert "is saved in" in stopped.log
        broken = False
        resumed = train(*overrides, folder=stopped.folder)
    assert resumed.curve("training/teacher_failures")[-1] == 0
    # No masked row of the first launch is trained on.
    assert resumed.curve("training/tokens")[-1] - resumed.curve("training/tokens")[-3] == pytest.approx(
        8 * sum(resumed.curve("response_length/mean")[-2:])
    )


SELF = ("algorithm=opd", f"{TEACHER}.placement=self", f"{TEACHER}.model_path=null")


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_a_student_has_nothing_to_learn_from_itself(train, temperature):
    run = train(*SELF, f"{ROLLOUT}.temperature={temperature}")
    assert abs(run.first_step[0]) < 1e-5 and abs(run.curve("actor/distillation/sampled_reverse_kl")[0]) < 1e-5


@pytest.mark.slow
def test_a_lora_student_learns_from_itself_with_a_hint_and_the_adapter_off(train, tiny, tmp_path):
    hints = make_prompts(8, seed=5)
    data = save_prompts(tmp_path / "hinted.parquet", tiny.prompts, hint=hints)
    run = train(
        *SELF,
        f"{TEACHER}.prompt_key=hint",
        f"data.train_files={data}",
        f"data.val_files={data}",
        "actor_rollout_ref.model.lora_rank=4",
        f"{ACTOR}.optim.lr=1e-2",
        "trainer.total_training_steps=2",
        "trainer.test_freq=2",
        GREEDY,
    )

    def recomputed(student):
        episodes = greedy_episodes(student, tiny.prompts)
        for episode, hint in zip(episodes, hints, strict=True):
            episode.teacher_prompt = prompt_ids(hint)
        return reference.distillation_step(student, load_model(tiny.student), episodes)[0]

    assert run.events.count(("build", "student")) == 1
    assert run.first_step[0] == pytest.approx(recomputed(load_model(tiny.student)), rel=1e-4)
    # The saved student has its adapter merged in, the rollouts had it too, and the teacher has not moved.
    saved = load_model(run.folder / "global_step_2" / "actor" / "huggingface")
    assert run.curve("val-aux/teacher_kl") == pytest.approx([recomputed(saved)], rel=1e-3)
