"""The training loss of every preset, on one micro-batch. It is the same for every engine."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from verl.trainer.distillation.losses import DISTILLATION_LOSS_REGISTRY
from verl.trainer.ppo.core_algos import get_adv_estimator_fn, kl_penalty
from verl.utils.metric import AggregationType, Metric

from verl_opd.config.spec import RunSpec
from verl_opd.core.comparison import DivergenceChoice
from verl_opd.core.divergences import as_kl_blend
from verl_opd.core.log_probs import bound_impossible
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.ragged import PaddedRows
from verl_opd.integration.registries.loss_modes import per_token_divergence
from verl_opd.integration.worker.byte_teachers import ByteTeacher
from verl_opd.integration.worker.diagnostics import LIVE, ON_POLICY, ON_POLICY_TAUGHT, TAUGHT
from verl_opd.integration.worker.micro_batch import MicroBatch
from verl_opd.integration.worker.policy_gradient import policy_gradient
from verl_opd.integration.worker.registered_loss import per_token_registered_loss
from verl_opd.integration.worker.token_passes import ComparisonPass
from verl_opd.objectives.fields import zero_outside
from verl_opd.objectives.needs import Input
from verl_opd.objectives.slots import DIVERGENCE, TOKEN_ADVANTAGE, NamedFunction, Slot
from verl_opd.objectives.watched import WatchedFunction
from verl_opd.training.host import UpdateInfo
from verl_opd.training.scores import ScoreTable

_K3_CLAMP = 10  # built into verl's k3
_OF_ROWS = ("progress", "on_policy")  # the fields that have no value for each token


class TrainingLoss(ComparisonPass):
    """policy loss + direct loss + token loss + NLL − entropy bonus + reference KL, whichever of them are on."""

    def __init__(
        self,
        spec: RunSpec,
        actor_config: Any,
        distillation_config: Any,
        update: UpdateInfo,
        table: ScoreTable,
        by_bytes: Mapping[int, ByteTeacher],
    ) -> None:
        objective = spec.objective
        self.actor_config, self.distillation_config, self.update = actor_config, distillation_config, update
        self.watched = _watched_functions(spec)
        self._token_counts: list[Tensor] = []
        choice = None
        if divergence := objective.divergence:
            watched = self.watched.get(DIVERGENCE)
            function = watched.of_distributions if watched else divergence.function.load()
            choice = DivergenceChoice(function, divergence.support, divergence.tail)
        with_distribution = objective.need_of(Input.STUDENT_TOP_K) is not None
        super().__init__(spec, table, by_bytes, choice or objective.truncated_kl, with_distribution)

    def fault(self) -> str | None:
        """What has gone wrong in a user's function on this rank."""
        return next(filter(None, (function.fault() for function in self.watched.values())), None)

    def take_token_counts(self) -> list[Tensor]:
        """For each micro-batch since the last call: its live tokens, those that count, and those where it is NaN."""
        counts, self._token_counts = self._token_counts, []
        return counts

    def __call__(self, model_output: dict[str, Tensor], data: Any, dp_group: Any = None) -> tuple[Tensor, dict]:
        batch = MicroBatch(self.spec, self.actor_config, model_output, self.settled(model_output, data))
        model_output.pop("student_dist", None)  # Megatron keeps each micro-batch's outputs until the last has run
        self.keep_records(batch.scores, batch.outputs)
        kinds = batch.index.row_tokens, batch.mask, batch.outputs["log_probs"].isnan()
        self._token_counts.append(torch.stack([tokens.sum() for tokens in kinds]))
        objective, actor, parts = self.spec.objective, self.actor_config, _Terms(self, batch, model_output)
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


def _watched_functions(spec: RunSpec) -> dict[Slot, WatchedFunction]:
    """All but the divergences with a gradient derived by hand, which the heads must get as they are."""
    objective = spec.objective
    loaded = [(named, named.load()) for named in objective.functions]
    watched = {named.slot: WatchedFunction(str(named), each) for named, each in loaded if not as_kl_blend(each)}
    if objective.registered_loss:
        watched[DIVERGENCE] = WatchedFunction(f"{DIVERGENCE.key}={objective.loss_mode}", per_token_registered_loss)
    return watched


class _Terms:
    """Each tensor is [N, ...], and is computed when a term or a function first asks for it."""

    def __init__(self, loss: TrainingLoss, batch: MicroBatch, model_output: dict[str, Tensor]) -> None:
        self._loss, self._batch, self._model_output = loss, batch, model_output
        self._objective, self._diagnostics = loss.spec.objective, batch.diagnostics

    def policy_loss(self) -> Tensor:
        actor, custom_fn = self._loss.actor_config, self._objective.token_advantage
        advantages = self._weighted(self._custom_advantage(custom_fn) if custom_fn else self._advantage)
        loss = self._policy_gradient(actor.policy_loss.loss_mode, actor, advantages, "actor/")
        self._diagnostics.add_share_of_total("actor/pg_loss", loss, ON_POLICY)
        return loss

    def direct_loss(self) -> Tensor:
        objective, batch, per_token = self._objective, self._batch, self._divergence
        self._diagnostics.describe_divergence(per_token)
        if objective.loss_max_clamp is not None:
            self._diagnostics.note_clamped(per_token.abs() > objective.loss_max_clamp)
            per_token = per_token.clamp(-objective.loss_max_clamp, objective.loss_max_clamp)
        if objective.loss_as_advantage:
            advantages = self._weighted(-per_token.detach().masked_fill(~batch.on_policy, 0))
            loss_config = self._loss.distillation_config.distillation_loss
            loss = self._policy_gradient("vanilla", loss_config, advantages, "distillation/")
        else:
            loss = self._aggregated_with_weights(per_token)
        if objective.follows_verl:
            self._diagnostics.add_share_of_total("distillation/loss", loss, TAUGHT)
        return loss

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
        return self._result_of(function, "token_weight").where(self._is_read(function), 1) if function else None

    def _custom_advantage(self, function: NamedFunction) -> Tensor:
        result = self._result_of(function, "token_advantage")
        return result.where(self._is_read(function), self._batch.masked("advantages"))

    def _is_read(self, function: NamedFunction) -> Tensor:
        """A function that needs a teacher sees no row without one."""
        reads_teacher = any(need.input is Input.TEACHER_SCORES for need in function.needs)
        return ~(self._batch.mask & ~self._batch.taught & reads_teacher)

    def _result_of(self, function: NamedFunction, metric: str) -> Tensor:
        # Outside no_grad, since another term may need the gradient of a field that is first asked for here.
        is_advantage = function.slot is TOKEN_ADVANTAGE
        mask = (self._batch.on_policy if is_advantage else self._batch.mask) & self._is_read(function)
        fields = {name: zero_outside(mask, self._field(name, mask)) for name in function.fields if name not in _OF_ROWS}
        index, watched = self._batch.index, self._loss.watched[function.slot]

        def on_rows(group: PaddedRows) -> Tensor:
            inputs: dict[str, Tensor | float] = {name: group.pad(values) for name, values in fields.items()}
            inputs |= {"progress": self._loss.update.progress, "on_policy": index.on_policy_rows[group.rows]}
            with torch.set_grad_enabled(function.slot.has_gradient):
                return watched.of_fields([inputs[name] for name in function.fields], group.pad(mask))

        result = index.by_token(on_rows, width=max((values.shape[1:].numel() for values in fields.values()), default=1))
        self._diagnostics.add_token_mean(f"distillation/{metric}", result, ON_POLICY if is_advantage else LIVE)
        return result

    def _field(self, name: str, mask: Tensor) -> Tensor:
        batch = self._batch
        per_token: dict[str, Callable[[], Tensor]] = {
            "log_prob": lambda: batch.symbol_log_probs,
            "old_log_prob": batch.old_symbol_log_probs,
            "teacher_log_prob": lambda: batch.teacher_log_probs,
            "ref_log_prob": lambda: batch.comparable(batch_layout.REF_SYMBOL_LOG_PROBS),
            "student_dist": lambda: batch.outputs["student_dist"],
            "teacher_dist": lambda: bound_impossible(batch.scores.symbols.with_tail()),
            "divergence": lambda: self._divergence,
            "entropy": lambda: batch.outputs["entropy"],
            "teacher_entropy": batch.scores.entropy,
            "reward_advantage": lambda: batch.masked("advantages"),
            "advantage": lambda: self._advantage,
            "mask": lambda: mask,
            "tokens": lambda: batch.index.at_live("responses").long(),
        }
        return per_token[name]()

    @cached_property
    def _advantage(self) -> Tensor:
        batch, term = self._batch, self._objective.teacher_term
        from_rewards = batch.masked("advantages")
        if not term:
            return from_rewards
        student = batch.symbol_log_probs.detach() if term.refresh else batch.old_symbol_log_probs()

        def on_rows(group: PaddedRows) -> Tensor:
            advantages: Tensor = get_adv_estimator_fn("opd")(
                token_level_rewards=None,
                response_mask=group.pad(batch.taught & batch.on_policy),
                config={"teacher_advantage": term.model_dump() | {"coef": self._loss.update.teacher_coef}},
                teacher_log_probs=group.pad(batch.teacher_log_probs),
                old_log_probs=group.pad(student),
            )[0]
            return advantages

        teacher_term = batch.index.by_token(on_rows)
        self._diagnostics.add_token_mean("distillation/teacher_advantage", teacher_term, ON_POLICY_TAUGHT)
        if term.clip is not None:
            is_clipped = (batch.teacher_log_probs - student).abs() > term.clip
            self._diagnostics.note_clamped(batch.index.on_policy & is_clipped)
        return from_rewards + teacher_term

    @cached_property
    def _divergence(self) -> Tensor:
        values, watched = self._unchecked_divergence(), self._loss.watched.get(DIVERGENCE)
        values = values.masked_fill(self._batch.mask & ~self._batch.taught, 0)
        return watched.finite(values, self._batch.mask) if watched else values

    def _unchecked_divergence(self) -> Tensor:
        objective, batch, loss = self._objective, self._batch, self._loss
        mode = objective.loss_mode
        if objective.divergence:
            values = batch.outputs["divergence"]
            if "tail_term" in batch.outputs:
                values = values + batch.tail_term()
            registered = DISTILLATION_LOSS_REGISTRY.get(mode, per_token_divergence)
            if registered is per_token_divergence:  # which would lay the batch out again, and wait for the device
                return values
            model_output = self._model_output | {"divergence": batch.index.to_sequences(values)}
            padded = registered(loss.actor_config, loss.distillation_config, model_output, batch.data)[0]
            return batch.index.whole.unpad(padded)
        if objective.registered_loss:
            return per_token_registered_loss(batch, objective, loss.actor_config, loss.distillation_config)
        if objective.truncated_kl:
            return batch.outputs["divergence"]
        per_token = kl_penalty(batch.symbol_log_probs, batch.teacher_log_probs, mode)
        self._diagnostics.add_token_mean("distillation/abs_loss", per_token.abs(), TAUGHT)
        if mode in ("k3", "low_var_kl"):
            self._diagnostics.note_clamped(per_token >= _K3_CLAMP)
        return per_token

    def _policy_gradient(self, mode: str, clips: Any, advantages: Tensor, metric_prefix: str) -> Tensor:
        # In bypass mode the ratio is already against the sampler.
        weights = None if self._loss.spec.bypass_mode else self._batch.importance_weights
        loss, metrics = policy_gradient(self._batch, mode, clips, advantages, weights)
        for name, value in metrics.items():
            name = metric_prefix + name.removeprefix("actor/")
            self._diagnostics.add(name, Metric(AggregationType.MEAN, value), ON_POLICY)
        return loss
