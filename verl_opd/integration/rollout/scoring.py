"""How an episode gets its reward, and how rewards become verl's validation metrics. Training and `eval` share it."""

from collections.abc import Callable, Sequence
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

# In an episode's `reward_extra_info`: its reward of 0 is only a placeholder.
UNSCORED = "opd_unscored"

_VerlWorker: Any = object


class Scoring(_VerlWorker):
    """A mixin over verl's agent workers."""

    trains_on_rewards: bool
    logs_zero_without_answer = True  # users' programs may read that metric

    async def _compute_score(self, outputs: list[AgentLoopOutput], kwargs: dict[str, Any]) -> None:
        """Prompts without answers get 0, where verl would raise. The guards refuse them if rewards are trained on."""
        reward = self.config.reward
        answer = {"ground_truth": None} | (kwargs.get("reward_model") or {})
        row = kwargs | {"data_source": kwargs.get("data_source"), "reward_model": answer}
        own_scorer = reward.custom_reward_function.path or reward.reward_model.enable
        has_answer = answer["ground_truth"] is not None
        if reward.num_workers and (own_scorer or has_answer or self.trains_on_rewards):
            try:
                return await super()._compute_score(outputs, row)
            except NotImplementedError:  # verl has no reward for this data_source
                if own_scorer or self.trains_on_rewards:
                    raise
        if outputs[-1].reward_score is None:
            outputs[-1].reward_score = 0.0
            if has_answer or not self.logs_zero_without_answer:
                outputs[-1].extra_fields["reward_extra_info"] = {UNSCORED: 1.0}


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
    """A data source that nothing has scored gets no metric. Beside scored rows, an unscored one is left out."""
    marks = values.get(UNSCORED) or [None] * len(uids)
    scored = [index for index, mark in enumerate(marks) if not mark]
    unscored = {uid for uid, mark in zip(uids, marks, strict=True) if mark}
    if expected := options.get("expected_acc_counts"):
        options["expected_acc_counts"] = {key: count for key, count in expected.items() if key[1] not in unscored}
    kept = {name: [column[index] for index in scored] for name, column in values.items() if name != UNSCORED}
    return verls_metrics(
        [sources[index] for index in scored], [uids[index] for index in scored], kept, turns, **options
    )
