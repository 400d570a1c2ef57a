"""Which prompts verl's async buffer takes for a step, where several batches were sent at the same step."""

import random

import pytest
from verl.trainer.ppo.v1 import replay_buffer

from verl_opd.integration.driver.queue_order import keep_given_rows_in_place

BATCH = 8


@pytest.fixture
def next_batch(monkeypatch):
    """Takes the prompts in the order of sending, and the statuses that each look at the queue finds."""

    def take(prompts, given, *looks):
        tags = [{uid: {"is_prompt": True, "global_steps": 3, "status": look[uid]} for uid in prompts} for look in looks]
        monkeypatch.setattr(replay_buffer.tq, "kv_list", iter({"train": each} for each in tags).__next__)
        buffer = replay_buffer.ReplayBufferAsync("colocate_async", {}, None, "drop", {}, poll_interval=0)
        keep_given_rows_in_place(buffer, set(given))
        ready, _ = buffer.wait_for_sampleable(3, "train", BATCH)
        return buffer._select_prompt_uids("train", ready, BATCH)[0]

    return take


def two_batches(seed):
    prompts = [f"{uid:x}" for uid in random.Random(seed).sample(range(2**32), 2 * BATCH)]
    return prompts, dict.fromkeys(prompts, "finished")


@pytest.mark.parametrize("seed", range(3))
def test_the_earlier_batch_is_taken_when_both_are_finished(next_batch, seed):
    prompts, finished = two_batches(seed)
    assert next_batch(prompts, prompts[:BATCH], finished) == prompts[:BATCH]


@pytest.mark.parametrize("status", ["pending", "running"])
def test_rollouts_of_the_next_step_do_not_replace_a_late_given_answer(next_batch, status):
    prompts, finished = two_batches(0)
    assert next_batch(prompts, prompts[:BATCH], finished | {prompts[5]: status}, finished) == prompts[:BATCH]


def test_a_slow_rollout_holds_nothing_up(next_batch):
    prompts, finished = two_batches(0)
    assert next_batch(prompts, prompts[1::2], finished | {prompts[0]: "running"}) == prompts[1 : BATCH + 1]
