"""Counts the updates that changed no weight, and says when a run has stopped learning."""

from dataclasses import dataclass

from verl_opd.errors import UserError

_PATIENCE_WITH_TIES = 10  # times the limit, for a first reward that is rare


class RuinedWeights(UserError):
    """They must not be saved. The message is the symptom."""


@dataclass
class Updates:
    """What became of some mini-batches."""

    applied: int = 0
    not_finite: int = 0
    all_masked: int = 0
    zero_gradient: int = 0
    rescaled: int = 0  # of `not_finite`, those that only made fp16's loss scaler lower its scale
    tied: int = 0  # of `zero_gradient`, those with nothing to learn: equal rewards, or a student equal to its teacher

    @property
    def skipped(self) -> int:
        return self.not_finite + self.all_masked + self.zero_gradient

    @property
    def were_finite(self) -> bool:
        """If any gradient was, the weights before these updates are sound."""
        return bool(self.applied or self.zero_gradient)

    def add(self, other: "Updates") -> None:
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)


class LearningWatch:
    """Over the steps of one launch. Ties are no fault, so they stop only a long run that has never learnt."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._has_learnt = False
        self._idle_steps, self._tied_steps, self._idle_updates = 0, 0, Updates()

    def note_step(self, updates: Updates) -> None:
        if updates.applied:
            self._has_learnt, self._idle_steps, self._tied_steps, self._idle_updates = True, 0, 0, Updates()
        elif updates.skipped > updates.rescaled:
            self._idle_updates.add(updates)
            if updates.skipped > updates.rescaled + updates.tied:
                self._idle_steps += 1
            else:
                self._tied_steps += 1

    def caution(self, has_ended: bool = False) -> str | None:
        """Of ties, where any other cause would have stopped the run."""
        is_all_in_vain = has_ended and self._tied_steps and not self._has_learnt
        return self._causes() if self._tied_steps == self._limit or is_all_in_vain else None

    def complaint(self, has_ended: bool = False, has_ever_learnt: bool = False) -> str | None:
        """A run that ends before it reaches the limit, without one update, has failed too.

        `has_ever_learnt` covers the run's earlier launches.
        """
        if self._limit is None:
            return None
        is_idle = self._idle_steps >= (1 if has_ended and not self._has_learnt else self._limit)
        is_tied = self._tied_steps >= _PATIENCE_WITH_TIES * self._limit
        if is_idle or (is_tied and not (self._has_learnt or has_ever_learnt)):
            return f"{self._causes()} trainer.max_steps_without_learning=null would go on anyway."
        return None

    def _causes(self) -> str:
        causes = []
        if count := self._idle_updates.not_finite:
            causes.append(
                f"In {count} update(s) the gradient was NaN or infinite: lower actor_rollout_ref.actor.optim.lr, and "
                "check the rewards and the loss's settings."
            )
        if count := self._idle_updates.all_masked:
            causes.append(
                f"In {count} update(s) every token was masked: check for empty answers and for a prompt_fn that gives "
                "no row a teacher, and loosen algorithm.seq_logprob_error_threshold or "
                "algorithm.rollout_correction.rollout_rs_threshold."
            )
        if count := self._idle_updates.zero_gradient - self._idle_updates.tied:
            causes.append(
                f"In {count} update(s) the gradient was exactly 0: check that the tokens' weights, and what your "
                "other functions return, are not all 0."
            )
        if count := self._idle_updates.tied:
            causes.append(
                f"In {count} update(s) the gradient was exactly 0, since the answers to each prompt had equal rewards "
                "or the student equals its teacher. Check the reward, and that the student sometimes earns it; or "
                "that the teacher is another model, or reads another prompt."
            )
        return " ".join([f"The last {self._idle_steps + self._tied_steps} step(s) learnt nothing.", *causes])
