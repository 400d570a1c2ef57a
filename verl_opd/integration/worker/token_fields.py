"""The fields that have a value for each token, of one micro-batch. Each is [N, ...], and computed when asked for."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from verl.trainer.distillation.losses import DISTILLATION_LOSS_REGISTRY
from verl.trainer.ppo.core_algos import get_adv_estimator_fn, kl_penalty

from verl_opd.config.objective import TeacherTerm
from verl_opd.core.log_probs import bound_impossible
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.ragged import PaddedRows
from verl_opd.integration.registries.loss_modes import per_token_divergence
from verl_opd.integration.worker.micro_batch import MicroBatch
from verl_opd.integration.worker.objective_pass import ObjectivePass
from verl_opd.integration.worker.registered_loss import per_token_registered_loss
from verl_opd.integration.worker.seats import Seat
from verl_opd.objectives.fields import Field
from verl_opd.objectives.slots import DIVERGENCE, Slot


class TokenFields:
    def __init__(self, source: ObjectivePass, batch: MicroBatch, model_output: dict[str, Tensor]) -> None:
        self._source, self._batch, self._model_output = source, batch, model_output
        self._objective, self._seats = source.spec.objective, batch.seats

    def of(self, field: Field) -> Tensor:
        """Any but `mask`, which differs from function to function."""
        if field.by_teacher:
            return self._of_teachers(field)
        batch = self._batch
        per_token: dict[str, Callable[[], Tensor]] = {
            "log_prob": lambda: self._seats[0].log_probs,
            "old_log_prob": self._seats[0].old_log_probs,
            "ref_log_prob": lambda: batch.index.live_outputs(batch.data[batch_layout.REF_SYMBOL_LOG_PROBS]),
            "entropy": lambda: batch.outputs["entropy"],
            "reward_advantage": lambda: batch.masked("advantages"),
            "tokens": lambda: batch.index.at_live("responses").long(),
        }
        return per_token[field.kind]()

    def _of_teachers(self, field: Field) -> Tensor:
        seats = self._seats
        number = self._source.spec.teacher_named(field.teacher).seat if field.teacher else None
        if field.kind == "advantage":
            return self.advantage(number)
        if field.kind == "divergence":
            return seats.weighted_sum(self.divergences) if number is None else self.divergences[number]
        of_seats: dict[str, Callable[[Seat], Tensor]] = {
            "teacher_log_prob": lambda seat: seat.teacher_log_probs,
            "teacher_entropy": lambda seat: seat.scores.entropy(),
            "student_dist": lambda seat: seat.output("student_dist"),
            "teacher_dist": lambda seat: bound_impossible(seat.scores.symbols.with_tail()),
        }
        of_seat = of_seats[field.kind]
        return seats.weighted_mean([*map(of_seat, seats)]) if number is None else of_seat(seats[number])

    def advantage(self, seat: int | None = None) -> Tensor:
        """With the teachers' weighted terms, or with that of one seat as it is."""
        from_rewards = self._batch.masked("advantages")
        if not (terms := self.teacher_terms):
            return from_rewards
        return from_rewards + (self._seats.weighted_sum(terms) if seat is None else terms[seat])

    @cached_property
    def teacher_terms(self) -> Sequence[Tensor]:
        """By seat, or none."""
        term = self._objective.teacher_term
        return [self._teacher_term(term, seat) for seat in self._seats] if term else []

    def _teacher_term(self, term: TeacherTerm, seat: Seat) -> Tensor:
        batch, student = self._batch, students_side(term, seat)

        def on_rows(group: PaddedRows) -> Tensor:
            advantages: Tensor = get_adv_estimator_fn("opd")(
                token_level_rewards=None,
                response_mask=group.pad(batch.taught & batch.on_policy),
                config={"teacher_advantage": term.model_dump() | {"coef": self._source.update.teacher_coef}},
                teacher_log_probs=group.pad(seat.teacher_log_probs),
                old_log_probs=group.pad(student),
            )[0]
            return advantages

        return batch.index.by_token(on_rows)

    @cached_property
    def divergences(self) -> Sequence[Tensor]:
        """By seat."""
        return [self._divergence(seat) for seat in self._seats]

    def _divergence(self, seat: Seat) -> Tensor:
        batch, divergence = self._batch, self._objective.divergence
        by_slot: dict[Slot, list[int]] = {}
        for index, teacher in seat.teachers.items():
            if self._objective.has_divergence_to(teacher):
                by_slot.setdefault(divergence.function_of(teacher).slot if divergence else DIVERGENCE, []).append(index)
        if not by_slot:
            return torch.zeros_like(seat.teacher_log_probs)
        values = self._unchecked_divergence(seat).masked_fill(batch.mask & ~batch.taught, 0)
        for slot, teachers in by_slot.items():
            if watched := self._source.watched.get(slot):
                tokens = seat.tokens_of(teachers)
                values = watched.finite(values, batch.mask & tokens).where(tokens, values)
        return values

    def _unchecked_divergence(self, seat: Seat) -> Tensor:
        objective, batch, source = self._objective, self._batch, self._source
        if objective.divergence:
            values = seat.output("divergence")
            if seat.has("tail_term"):
                values = values + seat.output("tail_term") * batch.staleness
            registered = DISTILLATION_LOSS_REGISTRY.get(objective.loss_mode, per_token_divergence)
            if registered is per_token_divergence:  # which would lay the batch out again, and wait for the device
                return values
            model_output = self._model_output | {"divergence": batch.index.to_sequences(values)}
            padded = registered(source.actor_config, source.distillation_config, model_output, batch.data)[0]
            return batch.index.whole.unpad(padded)
        if objective.registered_loss:
            return per_token_registered_loss(batch, seat, objective, source.actor_config, source.distillation_config)
        if objective.truncated_kl:
            return seat.output("divergence")
        estimate: Tensor = kl_penalty(seat.log_probs, seat.teacher_log_probs, objective.loss_mode)
        return estimate


def students_side(term: TeacherTerm, seat: Seat) -> Tensor:
    return seat.log_probs.detach() if term.refresh else seat.old_log_probs()
