"""Given answers in training: which prompts get one, when no rollout is needed, and what a step then logs."""

from collections.abc import Mapping
from itertools import compress

from verl_opd.config.given import GivenAnswers
from verl_opd.config.loop import LoopSpec
from verl_opd.training.host import Loop, Metrics, RowCounts
from verl_opd.training.prompts import steps_of_the_latest

# verl's metrics of rollouts and rewards. It has no way to log none of them.
OF_ROLLOUTS = (
    *("critic/", "response/", "response_length", "prompt_length/", "num_turns/", "variance_proxy/"),
    *("training/num_turns/", "training/off_policy/trajectory_", "training/rollout_probs_", "training/rollout_actor_"),
)


class GivenPrompts:
    def __init__(self, given: GivenAnswers, loop_spec: LoopSpec, loop: Loop) -> None:
        self._given, self._loop_spec, self._loop = given, loop_spec, loop
        self._sampled: set[str] = set()  # by uid, the prompts that may still need a rollout engine
        self.are_sent_ahead = loop_spec.is_async
        self.in_flight: set[str] = set()  # the given ones in the async modes. The host's queue drops those that end

    @property
    def share(self) -> float:
        return self._given.share_at(self._loop.step)

    def choose(self, texts: Mapping[str, str]) -> list[bool]:
        """Takes the rows that are being sent, by uid, and says of each whether its answer is given."""
        steps = steps_of_the_latest(len(texts), self._loop_spec, self._loop)
        is_given = [self._given.chooses(step, text) for step, text in zip(steps, texts.values(), strict=True)]
        chosen = set(compress(texts, is_given))
        if self.are_sent_ahead:
            self.in_flight |= chosen
        if self.share:
            self._sampled |= texts.keys() - chosen
        return is_given

    def need_no_rollout(self) -> bool:
        if not self.share:
            return False
        self._sampled &= {uid for uid, is_finished in self._loop.queued_prompts().items() if not is_finished}
        return not self._sampled

    def settle_metrics(self, metrics: Metrics, rows: RowCounts) -> None:
        for name in [] if rows.sampled else [name for name in metrics if name.startswith(OF_ROLLOUTS)]:
            del metrics[name]
        metrics["off_policy/share"] = rows.given / self._loop_spec.batch_size
        metrics["off_policy/scheduled_share"] = self.share

    def notice(self) -> str | None:
        if self._loop.step == self._given.steps and self._loop.step < self._loop.last_step:
            return f"The given answers end with step {self._loop.step}. From now on the student writes its own."
        return None
