"""verl's reward worker, with a time limit on each reward. verl has none, and takes any value for a score."""

import asyncio
from functools import partial
from typing import Any

import numpy as np
from omegaconf import DictConfig
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker

from verl_opd.rewards.failures import RewardSource
from verl_opd.rewards.thoughts import THOUGHT, ThoughtFinder

# These of verl's managers only queue for the function and call it, so the limit on the function is enough.
_PLAIN_MANAGERS = ("naive", "dapo", "gdpo", "rate_limited")


def reward_source(config: DictConfig) -> RewardSource:
    reward, function = config.reward, config.reward.custom_reward_function
    seconds = config.trainer.max_reward_seconds
    if function.path:
        return RewardSource(f"The reward function {function.name} of {function.path}", seconds)
    if reward.reward_model.enable:
        return RewardSource(f"The reward model {reward.reward_model.model_path}", seconds)
    name = "verl's reward function default_compute_score"
    if reward.reward_manager.source != "register":
        name = f"The reward manager {reward.reward_manager.name} of {reward.reward_manager.module.path}"
    return RewardSource(name, seconds, lets_through=(NotImplementedError,))  # for a data_source that verl does not know


class RewardWorker(RewardLoopWorker):
    """`compute_score` gives a finite score, or raises RewardFailed. It also works outside Ray."""

    def __init__(self, config: DictConfig, reward_router_address: str | None = None) -> None:
        super().__init__(config, reward_router_address)
        self.source, self._thoughts = reward_source(config), ThoughtFinder(self.input_tokenizer)
        reward, manager = config.reward, self.reward_manager
        self._manager_name = reward.reward_manager.source == "register" and reward.reward_manager.name
        is_model = reward.reward_model.enable and not reward.custom_reward_function.path
        self._only_calls_function = self._manager_name in _PLAIN_MANAGERS and not is_model
        if function := getattr(manager, "compute_score", None):  # a user's manager may expect any result of it
            manager.compute_score = self.source.limited(function, self._only_calls_function)

    async def compute_score(self, data: Any) -> dict[str, Any]:
        source, score = self.source, partial(super().compute_score, data)
        with source.blamed():
            await asyncio.to_thread(self._note_thoughts, data)
            result = await (score() if self._only_calls_function else source.awaited(score))
            values = result.get("reward_extra_info") or {}
            if self._manager_name == "rate_limited" and values.keys() in ({"acc", "error"}, {"acc", "timeout"}):
                # That manager has turned the failure into a reward of 0.
                cause = values.get("error", "it took more than reward.timeout").removeprefix(source.name)
                raise source.failure(f"failed: {cause.strip(' .')}")
            return {"reward_score": source.number(result["reward_score"]), "reward_extra_info": values}

    def _note_thoughts(self, data: Any) -> None:
        """Here, and not in the agent worker, whose fields would be stored with every row."""
        infos = data.non_tensor_batch.get("extra_info", [None] * len(data))
        noted = [
            {**(info or {}), THOUGHT: self._thoughts.thought(*_prompt_and_response(data, row))}
            for row, info in enumerate(infos)
        ]
        data.non_tensor_batch["extra_info"] = np.array(noted, dtype=object)


def _prompt_and_response(data: Any, row: int) -> tuple[list[int], list[int]]:
    """The response is cut as verl's reward managers cut it."""
    prompt, response, mask = (data.batch[key][row] for key in ("prompts", "responses", "attention_mask"))
    if "prompt_len" in data.non_tensor_batch:  # an agent loop's outputs, which are padded on the right
        prompt = prompt[: data.non_tensor_batch["prompt_len"][row]]
    else:
        prompt = prompt[mask[: len(prompt)].bool()]
    return prompt.tolist(), response[: mask[-len(response) :].sum()].tolist()
