"""The training loss of every preset, on one micro-batch. It is the same for every engine."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from verl.trainer.ppo.core_algos import kl_penalty
from verl.utils.metric import AggregationType, Metric

from verl_opd.config.objective import SAMPLED_ESTIMATORS, TeacherTerm
from verl_opd.integration.batch.function_fields import applied_rows, field_of_rows, stored_result
from verl_opd.integration.batch.ragged import PaddedRows
from verl_opd.integration.worker.diagnostics import LIVE, ON_POLICY, ON_POLICY_TAUGHT, TAUGHT
from verl_opd.integration.worker.micro_batch import MicroBatch
from verl_opd.integration.worker.objective_pass import ObjectivePass
from verl_opd.integration.worker.policy_gradient import policy_gradient
from verl_opd.integration.worker.token_fields import TokenFields, students_side
from verl_opd.objectives.fields import BATCH_SCOPE, Extent, zero_outside
from verl_opd.objectives.logged import LoggedMeans
from verl_opd.objectives.slots import TOKEN_ADVANTAGE, NamedFunction

_K3_CLAMP = 10  # built into verl's k3


class TrainingLoss(ObjectivePass):
    """policy loss + direct loss + token loss + NLL − entropy bonus + reference KL, whichever of them are on."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.logged = LoggedMeans()
        self._token_counts: list[Tensor] = []

    def take_token_counts(self) -> list[Tensor]:
        """For each micro-batch since the last call: its live tokens, those that count, and those where it is NaN."""
        counts, self._token_counts = self._token_counts, []
        return counts

    def __call__(self, model_output: dict[str, Tensor], data: Any, dp_group: Any = None) -> tuple[Tensor, dict]:
        batch = MicroBatch(self.spec, self.actor_config, model_output, self.settled(model_output, data))
        self.drop_distributions(model_output)  # Megatron keeps each micro-batch's outputs until the last has run
        self.keep_records(batch.seats)
        batch.diagnostics.describe_student(batch.outputs, self.spec.vocabulary)
        if self.spec.teachers:
            batch.diagnostics.describe_comparison(batch.seats)
        kinds = batch.index.row_tokens, batch.mask, batch.outputs["log_probs"].isnan()
        self._token_counts.append(torch.stack([tokens.sum() for tokens in kinds]))
        objective, actor, parts = self.spec.objective, self.actor_config, _Terms(self, batch, model_output)
        if objective.teacher_term:
            parts.describe_teacher_term(objective.teacher_term)
        terms = []
        if objective.has_policy_loss:
            terms.append(parts.policy_loss())
        if objective.loss_mode:
            terms.append(objective.loss_coef * parts.direct_loss())
        if objective.token_loss:
            terms.append(objective.token_loss_coef * parts.token_loss(objective.token_loss))
        if (given := self.spec.given) and given.nll_coef:
            terms.append(given.nll_coef * batch.aggregated(-batch.log_probs, batch.mask & ~batch.on_policy))
        if actor.entropy_coeff:
            bonus = batch.aggregated_on_policy(batch.outputs["entropy"], "actor/entropy_loss")
            terms.append(-actor.entropy_coeff * bonus)
        if actor.use_kl_loss and not self.update.is_all_given:
            to_reference = kl_penalty(batch.log_probs, batch.masked("ref_log_prob"), actor.kl_loss_type)
            terms.append(actor.kl_loss_coef * batch.aggregated_on_policy(to_reference, "kl_loss"))
        return torch.stack(terms).sum(), batch.diagnostics.metrics()


class _Terms:
    def __init__(self, loss: TrainingLoss, batch: MicroBatch, model_output: dict[str, Tensor]) -> None:
        self._loss, self._batch, self._fields = loss, batch, TokenFields(loss, batch, model_output)
        self._objective, self._diagnostics, self._seats = loss.spec.objective, batch.diagnostics, batch.seats

    def describe_teacher_term(self, term: TeacherTerm) -> None:
        summed = self._seats.weighted_sum(self._fields.teacher_terms)
        self._diagnostics.add_token_mean("distillation/teacher_advantage", summed, ON_POLICY_TAUGHT)
        if term.clip is not None:
            gaps = ((seat.teacher_log_probs - students_side(term, seat)).abs() for seat in self._seats)
            self._note_clamped([self._batch.index.on_policy & (gap > term.clip) for gap in gaps])

    def _note_clamped(self, by_seat: list[Tensor]) -> None:
        self._diagnostics.note_clamped(self._seats.weighted_mean(by_seat) > 0)

    def policy_loss(self) -> Tensor:
        actor, custom_fn = self._loss.actor_config, self._objective.token_advantage
        advantages = self._weighted(self._custom_advantage(custom_fn) if custom_fn else self._fields.advantage())
        loss = self._policy_gradient(actor.policy_loss.loss_mode, actor, advantages, "actor/")
        self._diagnostics.add_share_of_total("actor/pg_loss", loss, ON_POLICY)
        return loss

    def direct_loss(self) -> Tensor:
        objective, batch, by_seat = self._objective, self._batch, self._fields.divergences
        per_token = self._seats.weighted_sum(by_seat)
        self._diagnostics.describe_divergence(per_token)
        if len(by_seat) > 1 or (objective.divergence and objective.divergence.by_teacher):
            self._log_each_teachers_loss()
        if objective.loss_mode in SAMPLED_ESTIMATORS:
            self._diagnostics.add_token_mean("distillation/abs_loss", per_token.abs(), TAUGHT)
        if objective.loss_mode in ("k3", "low_var_kl"):
            self._note_clamped([values >= _K3_CLAMP for values in by_seat])
        if (most := objective.loss_max_clamp) is not None:
            self._note_clamped([values.abs() > most for values in by_seat])
            per_token = self._seats.weighted_sum([values.clamp(-most, most) for values in by_seat])
        if objective.loss_as_advantage:
            advantages = self._weighted(-per_token.detach().masked_fill(~batch.on_policy, 0))
            loss_config = self._loss.distillation_config.distillation_loss
            loss = self._policy_gradient("vanilla", loss_config, advantages, "distillation/")
        else:
            loss = self._aggregated_with_weights(per_token)
        if objective.follows_verl:
            self._diagnostics.add_share_of_total("distillation/loss", loss, TAUGHT)
        return loss

    def _log_each_teachers_loss(self) -> None:
        for seat, values in zip(self._seats, self._fields.divergences, strict=True):
            for index, teacher in seat.teachers.items():
                if self._objective.has_divergence_to(teacher):
                    tokens = self._batch.mask & seat.tokens_of([index])
                    self._loss.logged.add(f"teacher/{teacher.name}/loss", values, tokens)

    def token_loss(self, function: NamedFunction) -> Tensor:
        return self._aggregated_with_weights(self._result_of(function, "token_loss"))

    def _aggregated_with_weights(self, per_token: Tensor) -> Tensor:
        importance = self._batch.importance_weights
        return self._batch.aggregated(self._weighted(per_token if importance is None else per_token * importance))

    def _weighted(self, per_token: Tensor) -> Tensor:
        return per_token if self._token_weight is None else per_token * self._token_weight

    @cached_property
    def _token_weight(self) -> Tensor | None:
        function = self._objective.token_weight
        return self._result_of(function, "token_weight", otherwise=1) if function else None

    def _custom_advantage(self, function: NamedFunction) -> Tensor:
        return self._result_of(function, "token_advantage", otherwise=self._batch.masked("advantages"))

    def _result_of(self, function: NamedFunction, metric: str, otherwise: Tensor | float = 0) -> Tensor:
        """`otherwise` is for the rows to which it is not applied."""
        batch, index = self._batch, self._batch.index
        is_applied = applied_rows(function, self._loss.spec, batch.data).to(index.device, non_blocking=True)[index.rows]
        if function.scope == BATCH_SCOPE:
            result = batch.masked(stored_result(function))
        else:
            result = self._called_on_rows(function, batch.mask & is_applied)
        result = result.where(is_applied | ~batch.mask, otherwise)
        kind = ON_POLICY if function.slot is TOKEN_ADVANTAGE else LIVE
        self._diagnostics.add_token_mean(f"distillation/{metric}", result, kind)
        return result

    def _called_on_rows(self, function: NamedFunction, mask: Tensor) -> Tensor:
        index, watched, named = self._batch.index, self._loss.watched[function.slot], function.fields.items()
        # Outside no_grad, since another term may need the gradient of a field that is first asked for here.
        of_tokens = {
            name: mask if name == "mask" else zero_outside(mask, self._fields.of(field))
            for name, field in named
            if field.extent is Extent.TOKEN
        }
        of_rows = {
            name: field_of_rows(index.data, name).to(index.device, non_blocking=True)
            for name, field in named
            if field.extent is Extent.ROW
        }

        def on_rows(group: PaddedRows) -> Tensor:
            counted = group.pad(mask)
            inputs: dict[str, Any] = {name: group.pad(values) for name, values in of_tokens.items()}
            inputs |= {name: values[group.rows] for name, values in of_rows.items()}
            inputs |= self._loss.update.schedule | {"log": self._loss.logged.logger(counted)}
            with torch.set_grad_enabled(function.slot.has_gradient):
                return watched.of_fields([inputs[name] for name in function.fields], counted)

        return index.by_token(on_rows, width=max((each.shape[1:].numel() for each in of_tokens.values()), default=1))

    def _policy_gradient(self, mode: str, clips: Any, advantages: Tensor, metric_prefix: str) -> Tensor:
        # In bypass mode the ratio is already against the sampler.
        weights = None if self._loss.spec.bypass_mode else self._batch.importance_weights
        loss, metrics = policy_gradient(self._batch, mode, clips, advantages, weights)
        for name, value in metrics.items():
            name = metric_prefix + name.removeprefix("actor/")
            self._diagnostics.add(name, Metric(AggregationType.MEAN, value), ON_POLICY)
        return loss
