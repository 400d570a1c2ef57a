"""A user's reward manager, which verl is made to call as it calls a colocated reward model: once a batch is whole."""

import math

from verl.experimental.reward_loop.reward_loop import RewardLoopManager
from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase

RewardLoopManager.reward_loop_worker_handles = None


class ByFirstWord(RewardManagerBase):
    """NaN for a prompt that begins with w0, and otherwise between 1 and 2."""

    def __init__(self, config, tokenizer, compute_score, **_):
        super().__init__(config, tokenizer, compute_score)

    async def run_single(self, data):
        is_faulty = data[0].non_tensor_batch["raw_prompt"][0]["content"].split()[0] == "w0"
        return {"reward_score": math.nan if is_faulty else 1 + int(data[0].batch["responses"][0]) / 1000}
