"""Multi-turn episodes: OpenEnv, verl's tool loop, and loops with several outputs."""

import os
import signal

import pytest
import yaml

from tests.support import reference
from tests.support.environments import read_stats, reward_for, serve_test_environment
from tests.support.runs import ACTOR, GREEDY, RESPONSE_LENGTH, ROLLOUT, TEACHER, added_teacher
from tests.support.tiny_models import CHAT_STOP, chat, load_model, make_prompts, make_tokenizer, save_prompts

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
TURN_TOKENS, TURNS = 4, 3


def play(student, text):
    """One greedy episode of the test environment, and its reward."""
    tokenizer = make_tokenizer()
    opening = tokenizer.apply_chat_template(chat(text) + chat("begin"), add_generation_prompt=True, tokenize=False)
    episode, reward = reference.Episode(tokenizer.encode(opening), [], []), 0.0
    for turn in range(1, TURNS + 1):
        said = reference.greedy(student, episode.prompt + episode.response, TURN_TOKENS, [CHAT_STOP])
        reward += reward_for(tokenizer.decode(said, skip_special_tokens=True).strip()) / TURNS
        closing = "" if said[-1] == CHAT_STOP else "<end> "
        heard = (
            tokenizer.encode(f"{closing}<start> user turn {turn % TURNS} <end> <start> assistant")
            if turn < TURNS
            else []
        )
        episode.response += said + heard
        episode.mask += [1] * len(said) + [0] * len(heard)
    return episode, reward


@pytest.fixture(scope="module")
def episodes_run(start, tiny, tmp_path_factory):
    """A first step of 16 slow episodes, a second with one of each fault, and a third in which the server dies."""
    prompts = make_prompts(48)
    delays = [1.0] * 16 + [30.0] + [0.0] * 15 + [3.0] * 16
    resets = [{"turns": TURNS, "delay": delay, "fault": "", "start": "begin"} for delay in delays]
    resets[17]["fault"], resets[18]["fault"], resets[19]["start"] = "step", "reset", "w1 " * 40
    data = save_prompts(tmp_path_factory.mktemp("episodes") / "data.parquet", prompts, reset=resets)
    with serve_test_environment(capacity=64) as url:
        run = start(
            "algorithm=opd",
            f"data.train_files={data}",
            "data.train_batch_size=16",
            "data.max_response_length=48",
            f"openenv.url={url}",
            f"openenv.max_turn_tokens={TURN_TOKENS}",
            "openenv.timeout=5",
            "+openenv.headers_from_env.X-Api-Key=GAME_KEY",
            "distillation.teacher_requests.max_failed_share=0.2",
            "trainer.max_outage_seconds=8",
            f"{ACTOR}.optim.lr=0",
            "trainer.total_training_steps=3",
            GREEDY,
            env={"GAME_KEY": "secret-4711"},
        )
        run.wait_until(lambda: read_stats(url)["resets"] > 32)
        stats = read_stats(url)
        os.kill(stats["pid"], signal.SIGKILL)
        run.wait(expect_success=False, timeout=120)
    return run, prompts, stats


def test_a_multi_turn_step_matches_the_reference(episodes_run, tiny):
    run, prompts, _ = episodes_run
    student = load_model(tiny.student)
    episodes, rewards = zip(*(play(student, text) for text in prompts[:16]), strict=True)
    right = reference.distillation_step(student, load_model(tiny.teacher), episodes)
    assert run.first_step == pytest.approx(right, rel=1e-4)
    assert run.curve("critic/score/mean")[0] == pytest.approx(sum(rewards) / 16)


def test_slow_episodes_overlap_within_the_limit_on_sessions(episodes_run):
    assert 16 <= episodes_run[2]["peak"] <= 17  # the server still holds the session that timed out


def test_a_time_out_ends_and_counts_one_episode(episodes_run):
    assert episodes_run[0].curve("openenv/timeouts") == [0, 1]


def test_failed_episodes_are_counted_and_left_out_of_the_rewards(episodes_run, tiny):
    run, prompts, _ = episodes_run
    assert run.curve("openenv/failures") == run.curve("training/rollout_failures") == [0, 2]
    assert run.curve("openenv/retries") == [0, 1] and run.curve("openenv/malformed_actions") == [0, 0]
    student = load_model(tiny.student)
    rewards = [0, *(play(student, prompts[row])[1] for row in [18, *range(20, 32)])]
    assert run.curve("critic/score/mean")[1] == pytest.approx(sum(rewards) / 14)


def test_a_dead_environment_is_a_named_stop(episodes_run):
    log = episodes_run[0].log
    assert "verl-opd stopped: " in log and "environment at http://127.0.0.1" in log.split("verl-opd stopped: ")[1]
    assert "Step 2 is saved" in log


def test_no_file_holds_the_environments_key(episodes_run):
    assert not any(b"secret-4711" in path.read_bytes() for path in episodes_run[0].folder.rglob("*") if path.is_file())


def test_every_output_of_an_episode_is_scored_in_one_update_by_a_colocated_and_a_pool_teacher(train, tiny, tmp_path):
    outputs = [2, 2, 1, 0, 2, 2, 2, 2]  # 0: an empty answer that has a reward
    loops = tmp_path / "loops.yaml"
    loops.write_text(yaml.dump([{"name": "several", "_target_": "run_extras.SeveralOutputs"}]))
    # Rows have answers, but verl knows no reward for their source; the last goes through verl's own tool loop.
    columns = {
        "outputs": outputs,
        "agent_name": ["several"] * 7 + ["tool_agent"],
        "data_source": ["near", "pooled"] * 4,
    }
    data = save_prompts(tmp_path / "data.parquet", tiny.prompts, reward_model=[{"ground_truth": "1"}] * 8, **columns)
    run = train(
        "algorithm=opd",
        f"data.train_files={data}",
        f"{TEACHER}.key=near",
        *added_teacher("pooled", model_path=tiny.teacher, placement="pool"),
        f"{ROLLOUT}.agent.agent_loop_config_path={loops}",
        GREEDY,
    )
    student = load_model(tiny.student)
    episodes = reference.greedy_episodes(student, tiny.prompts, RESPONSE_LENGTH, [CHAT_STOP])
    del episodes[2].response[(len(episodes[2].response) + 1) // 2 :], episodes[3]
    right = reference.distillation_step(student, load_model(tiny.teacher), episodes)
    assert run.first_step == pytest.approx(right, rel=1e-4)
    assert run.events.count(("update", "student")) == 1
