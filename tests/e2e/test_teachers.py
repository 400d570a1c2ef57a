"""Every placement of a teacher, and what a failing one does to a run."""

from statistics import fmean

import pytest
import torch

from tests.support import reference
from tests.support.given_data import answer_of
from tests.support.run_extras import low_words
from tests.support.runs import ACTOR, GREEDY, RESPONSE_LENGTH, ROLLOUT, SUPPORT, TEACHER, added_teacher
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import CHAT_STOP, load_model, make_prompts, make_tokenizer, prompt_ids, save_prompts
from verl_opd.teachers.trials import PROBE_IDS

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
ROUTES = ["near", "pooled", "far", "far", "far", "far", "pooled", "near"]
HINTS = make_prompts(8, seed=5)
UNREWARDED, UNSCORED = 0, 5


def greedy_episodes(student, prompts):
    return reference.greedy_episodes(student, prompts, RESPONSE_LENGTH, [CHAT_STOP])


@pytest.fixture(scope="module")
def mixed(start, tiny, tmp_path_factory):
    """In step 1, a reward fails, and the server fails three rows once and one for good. In step 2 it is uniform."""
    columns = {"data_source": ROUTES, "hint": HINTS}
    columns["extra_info"] = [{"fault": "none" * (row == UNREWARDED)} for row in range(8)]
    columns["response"] = [None, answer_of(tiny.prompts[0])] * 4  # which a run without given answers ignores
    data = save_prompts(tmp_path_factory.mktemp("data") / "routed.parquet", tiny.prompts, **columns)
    faults, refused = iter(["503", "hang_up", "short"]), prompt_ids(HINTS[UNSCORED])

    def misbehave(ids, attempt):
        if ids == PROBE_IDS:
            return None
        if 1 in run.steps:
            return "uniform"
        return "400" if ids[: len(refused)] == refused else None if attempt else next(faults, None)

    with serve_model(tiny.teacher, misbehave=misbehave) as server:
        run = start(
            *("algorithm=opd", f"data.train_files={data}", f"{TEACHER}.key=near", GREEDY),
            *added_teacher("pooled", model_path=tiny.tied_student, placement="pool"),
            *added_teacher("far", model_path=tiny.teacher, url=server.url, prompt_key="hint"),
            f"reward.custom_reward_function.path={SUPPORT}/run_extras.py",
            *("reward.custom_reward_function.name=fickle", "distillation.teacher_requests.max_failed_share=0.3"),
            *("trainer.n_gpus_per_node=2", "trainer.total_training_steps=2"),
            f"{ROLLOUT}.temperature=0.7",  # servers are untempered, so everything is compared at 1
            env={"VERL_OPD_TEACHER_API_KEY": "secret-4711"},
        )
        return run.wait(expect_success=False)


def test_mixed_placements_are_routed_retried_or_masked_and_agree_with_the_reference(mixed, tiny):
    student = load_model(tiny.student)
    episodes = greedy_episodes(student, tiny.prompts)
    for episode, route, hint in zip(episodes, ROUTES, HINTS, strict=True):
        episode.teacher_prompt = prompt_ids(hint) if route == "far" else None
    teachers = [load_model(tiny.tied_student if route == "pooled" else tiny.teacher) for route in ROUTES]
    pooled, _ = reference.distillation_step(student, teachers[1], [episodes[1], episodes[6]])
    assert mixed.curve("teacher/pooled/topk_reverse_kl") == pytest.approx([pooled], rel=1e-4)
    del episodes[UNSCORED], teachers[UNSCORED]
    assert mixed.first_step == pytest.approx(reference.distillation_step(student, teachers, episodes), rel=1e-4)
    assert mixed.curve("training/teacher_retries") == [3] and mixed.curve("training/teacher_failures") == [1]
    assert not any(b"secret-4711" in path.read_bytes() for path in mixed.folder.rglob("*") if path.is_file())


def test_a_reward_that_is_only_logged_costs_no_row_and_nor_does_a_column_with_gaps(mixed, tiny):
    assert len(mixed.first_episodes) == 7 and mixed.curve("training/reward_failures") == [1]
    episodes = greedy_episodes(load_model(tiny.student), tiny.prompts[UNREWARDED + 1 :])
    texts = make_tokenizer().batch_decode([episode.response for episode in episodes], skip_special_tokens=True)
    assert mixed.curve("critic/score/mean") == pytest.approx([fmean(map(low_words, texts))])
    assert not mixed.curve("off_policy/share")


def test_a_uniform_teacher_stops_the_run_with_a_checkpoint_of_the_step_before(mixed):
    assert "verl-opd stopped: The output of the teacher far" in mixed.log and "is uniform" in mixed.log
    assert f"Step 1 is saved in {mixed.folder / 'global_step_1'}" in mixed.log
    assert (mixed.folder / "latest_checkpointed_iteration.txt").read_text() == "1"
    assert torch.load(mixed.folder / "global_step_1" / "data.pt", weights_only=False)["_num_yielded"] == 1


def test_an_async_run_that_its_teacher_stopped_resumes_with_fresh_scores(start, train, tiny):
    def misbehave(ids, attempt):
        scored = sum(request != PROBE_IDS for request in server.requests)
        return "400" if broken and ids != PROBE_IDS and scored > 16 else None

    with serve_model(tiny.teacher, misbehave=misbehave) as server:
        overrides = ("algorithm=opd", "trainer.v1.trainer_mode=separate_async", "actor_rollout_ref.hybrid_engine=false")
        overrides += (f"{TEACHER}.url={server.url}", f"{ACTOR}.ppo_mini_batch_size=4", "trainer.total_training_steps=4")
        broken = True
        stopped = start(*overrides).wait(expect_success=False)
        assert "got no scores from the teacher" in stopped.log and "is saved in" in stopped.log
        broken = False
        resumed = train(*overrides, folder=stopped.folder)
    assert resumed.curve("training/teacher_failures")[-1] == 0
    # No masked row of the first launch is trained on.
    assert resumed.curve("training/tokens")[-1] - resumed.curve("training/tokens")[-3] == pytest.approx(
        8 * sum(resumed.curve("response_length/mean")[-2:])
    )
