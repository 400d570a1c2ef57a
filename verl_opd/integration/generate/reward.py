"""The run's reward function, called as verl's reward manager calls it."""

import asyncio
import inspect
import itertools
import sys
from typing import Any

from omegaconf import DictConfig
from tqdm import tqdm
from verl.trainer.ppo.reward import get_custom_reward_fn
from verl.utils.reward_score import default_compute_score

from verl_opd.errors import UserError, printable
from verl_opd.generation.output import Score
from verl_opd.generation.prompt_files import Row
from verl_opd.integration.rollout.reward_worker import reward_source
from verl_opd.rewards.failures import RewardFailed
from verl_opd.rewards.thoughts import THOUGHT, thought_of
from verl_opd.teachers.writing import Written


class Reward:
    def __init__(self, config: DictConfig) -> None:
        self._custom_fn, self._source_key = get_custom_reward_fn(config), config.data.reward_fn_key
        self._source, reward = reward_source(config), config.reward
        self._needs_a_server = reward.reward_model.enable or reward.sandbox_fusion.url
        self._max_failed_share = config.distillation.teacher_requests.max_failed_share

    def score(self, row: Row, answer: Written) -> float | None:
        """None where there is nothing to score it with. Raises RewardFailed."""
        truth = (row.values.get("reward_model") or {}).get("ground_truth")
        if self._needs_a_server or (truth is None and not self._custom_fn):
            return None
        extra_info = (row.values.get("extra_info") or {}) | {"truncated": not answer.has_stopped, "num_turns": 2}
        extra_info |= {"rollout_reward_scores": {}, THOUGHT: thought_of(answer.text)}
        try:
            result = self._source.limited(self._call)(
                data_source=row.values.get(self._source_key),
                solution_str=answer.text,
                ground_truth=truth,
                extra_info=extra_info,
            )
        except NotImplementedError:  # verl has no reward for this data_source
            return None
        except RewardFailed as failure:
            raise RewardFailed(
                f"The reward fails on row {row.number:,} of data.train_files. {printable(failure)} Correct the row, "
                "or reward.custom_reward_function."
            ) from failure
        return self._source.score(result)

    def with_failures_counted(self, answers: int) -> Score:
        """`score`, but None for a failure, as long as few enough of all `answers` have failed."""
        failures, share = itertools.count(1), self._max_failed_share

        def score(row: Row, answer: Written) -> float | None:
            try:
                return self.score(row, answer)
            except RewardFailed as failure:
                if (count := next(failures)) > share * answers:
                    raise UserError(
                        f"Of {answers:,} answers, {count:,} got no reward, which is more than "
                        f"distillation.teacher_requests.max_failed_share={share}. {failure}"
                    ) from failure
                if count == 1:
                    tqdm.write(f"{failure} Such rows get no score.", file=sys.stderr)
                return None

        return score

    def _call(self, **arguments: Any) -> Any:
        result = (self._custom_fn or default_compute_score)(**arguments)
        return asyncio.run(result) if inspect.iscoroutine(result) else result
