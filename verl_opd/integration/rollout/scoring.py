"""How an episode gets its reward, and how rewards become verl's validation metrics. Training and `eval` share it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np
import ray
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, AgentLoopWorker

from verl_opd.config.lookups import OPENENV_LOOP
from verl_opd.integration.rollout.reward_worker import reward_source
from verl_opd.rewards.failures import RewardSource
from verl_opd.runs.pass_at_k import pass_rates

# In an episode's `reward_extra_info`: its reward of 0 is only a placeholder.
UNSCORED = "opd_unscored"


class EpisodeScorer:
    """Asks through one of verl's agent workers, which then finds the episode scored and asks no more."""

    def __init__(self, worker: AgentLoopWorker, trains_on_rewards: bool) -> None:
        self._worker, self._config, self._trains_on_rewards = worker, worker.config, trains_on_rewards

    async def score(self, outputs: Sequence[AgentLoopOutput], row: dict[str, Any]) -> None:
        """Gives the last output a finite reward, or marks it as having nothing to score it, or raises RewardFailed."""
        last, source = outputs[-1], self._loop_as_source(row.get("agent_name"))
        if last.reward_score is None:
            if self._worker.reward_loop_worker_handles is None:  # a colocated reward model scores the whole batch later
                return
            if await self._ask_reward_workers(outputs, row):
                source = reward_source(self._config)
            else:
                mark_unscored(last)
        if self._trains_on_rewards and is_unscored(last.extra_fields):
            raise source.failure("returned no reward, and this run trains on rewards")
        last.reward_score = source.number(last.reward_score)
        values = last.extra_fields.get("reward_extra_info") or {}
        if "acc" in values:  # validation ranks by it
            values["acc"] = source.number(values["acc"], "acc")

    async def _ask_reward_workers(self, outputs: Sequence[AgentLoopOutput], row: dict[str, Any]) -> bool:
        """False for a prompt that nothing can score. The guards refuse those if rewards are trained on."""
        reward, source = self._config.reward, reward_source(self._config)
        answer = {"ground_truth": None} | (row.get("reward_model") or {})
        is_custom = reward.custom_reward_function.path or reward.reward_model.enable
        if not (reward.num_workers and (is_custom or self._trains_on_rewards or answer["ground_truth"] is not None)):
            return False
        # A worker that stays dead ends the run. A data_source that verl has no reward for is only a fault if needed.
        passing = (ray.exceptions.RayActorError, *(() if self._trains_on_rewards else source.lets_through))
        try:
            with replace(source, lets_through=passing).blamed():
                row = row | {"data_source": row.get("data_source"), "reward_model": answer}
                await self._worker._compute_score(outputs, row)
        except NotImplementedError:
            return False
        return True

    def _loop_as_source(self, loop: str | None) -> RewardSource:
        name = f"The environment at {self._config.openenv.url}" if loop == OPENENV_LOOP else f"The agent loop {loop}"
        return RewardSource(name, self._config.trainer.max_reward_seconds)


def mark_unscored(output: AgentLoopOutput) -> None:
    output.reward_score, output.extra_fields["reward_extra_info"] = 0.0, {UNSCORED: 1.0}


def is_unscored(extra_fields: dict[str, Any]) -> bool:
    return UNSCORED in (extra_fields.get("reward_extra_info") or {})


def complete(output: AgentLoopOutput, stop_ids: Sequence[int], has_log_probs: bool) -> None:
    if not output.response_ids:
        # verl puts the reward on the last token, so an empty response becomes one masked token.
        output.response_ids, output.response_mask = [stop_ids[0]], [0]
        output.response_logprobs = [0.0] if has_log_probs else None
    generated = [token for token, kept in zip(output.response_ids, output.response_mask, strict=True) if kept]
    # Reward functions find this in `extra_info`.
    output.extra_fields["truncated"] = bool(generated) and generated[-1] not in stop_ids
    output.extra_fields.setdefault("reward_extra_info", {})


def metrics_of_the_scored(
    verls_metrics: Callable[..., dict[str, float]],
    sources: list[Any],
    uids: list[str],
    values: dict[str, list[Any]],
    turns: list[int],
    **options: Any,
) -> dict[str, float]:
    """Each prompt gets the mean of its scored answers. A prompt or a data source without any is left out."""
    marks = values.get(UNSCORED) or [None] * len(uids)
    columns = {name: column for name, column in values.items() if name != UNSCORED}
    prompts: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for index in (index for index, mark in enumerate(marks) if not mark):
        prompts[str(sources[index]), str(uids[index])].append({name: each[index] for name, each in columns.items()})
    if expected := options.get("expected_acc_counts"):
        options["expected_acc_counts"] = {prompt: count for prompt, count in expected.items() if prompt in prompts}
    counts = expected or _fullest_of_its_source(sources, uids)
    passes = _pass_metrics(prompts, counts)  # before averages stand in for missing answers
    for prompt, answers in prompts.items():
        # verl would take a missing answer for a wrong one in `acc`, and rename the prompt's other metrics.
        answers += [_average(answers)] * (counts.get(prompt, 0) - len(answers))
    metrics = verls_metrics([], [], {}, turns, **options)
    for source in dict.fromkeys(source for source, _ in prompts):
        rows = [(uid, answer) for (each, uid), answers in prompts.items() if each == source for answer in answers]
        # verl 0.9.0 and the main of August 2026 fail on a value that only another source's reward gives.
        names = [name for name in columns if any(answer[name] is not None for _, answer in rows)]
        kept = {name: [answer[name] for _, answer in rows] for name in names}
        metrics |= verls_metrics([source] * len(rows), [uid for uid, _ in rows], kept, turns, **options)
    return metrics | passes


def _pass_metrics(
    prompts: dict[tuple[str, str], list[dict[str, Any]]], counts: dict[tuple[str, str], int]
) -> dict[str, float]:
    """verl's best@k draws with replacement, so it is too low: it gives about 0.65 for one right answer among k."""
    metrics: dict[str, float] = {}
    for source in dict.fromkeys(source for source, _ in prompts):
        own = {prompt: answers for prompt, answers in prompts.items() if prompt[0] == source}
        has_acc = all(answer.get("acc") is not None for answers in own.values() for answer in answers)
        name = "acc" if has_acc else "reward"
        scores = [[answer[name] for answer in answers] for answers in own.values()]
        asked = min(counts.get(prompt, len(answers)) for prompt, answers in own.items())
        metrics |= {f"val-aux/{source}/{name}/pass@{k}": rate for k, rate in pass_rates(scores, asked).items()}
    return metrics


def _fullest_of_its_source(sources: list[Any], uids: list[str]) -> dict[tuple[str, str], int]:
    """verl 0.9.0 and the main of August 2026 do not say how many answers they asked for."""
    counts = Counter(zip(map(str, sources), map(str, uids), strict=True))
    most: dict[str, int] = defaultdict(int)
    for (source, _), count in counts.items():
        most[source] = max(most[source], count)
    return {(source, uid): most[source] for source, uid in counts}


def _average(answers: list[dict[str, Any]]) -> dict[str, Any]:
    """What is no number, such as `pred`, is taken from the first."""
    columns = {name: [answer[name] for answer in answers] for name in answers[0]}
    return {
        name: fmean(column) if all(isinstance(value, Real | np.bool_) for value in column) else column[0]
        for name, column in columns.items()
    }
