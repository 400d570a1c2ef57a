"""The run's reward function, called as verl's reward manager calls it."""

import asyncio
import inspect
from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.reward import get_custom_reward_fn
from verl.utils.reward_score import default_compute_score

from verl_opd.errors import UserError, first_line
from verl_opd.generation.prompt_files import Row
from verl_opd.teachers.writing import Written


class Reward:
    def __init__(self, config: DictConfig) -> None:
        self._own, self._source_key = get_custom_reward_fn(config), config.data.reward_fn_key
        reward = config.reward
        self._needs_a_server = reward.reward_model.enable or reward.sandbox_fusion.url

    def score(self, row: Row, answer: Written) -> float | None:
        """None where there is nothing to score it with."""
        truth = (row.values.get("reward_model") or {}).get("ground_truth")
        if self._needs_a_server or (truth is None and not self._own):
            return None
        extra_info = (row.values.get("extra_info") or {}) | {"truncated": not answer.has_stopped, "num_turns": 2}
        try:
            result: Any = (self._own or default_compute_score)(
                data_source=row.values.get(self._source_key),
                solution_str=answer.text,
                ground_truth=truth,
                extra_info=extra_info | {"rollout_reward_scores": {}},
            )
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
            return float(result["score"] if isinstance(result, dict) else result)
        except Exception as error:
            if isinstance(error, NotImplementedError) and not self._own:  # verl has no reward for this data_source
                return None
            raise UserError(
                f"The reward fails on row {row.number:,} of data.train_files ({type(error).__name__}: "
                f"{first_line(error)}). Correct the row, or reward.custom_reward_function."
            ) from error
