"""Calls a user's entry of verl's distillation registry with the inputs that verl's own trainer would give it."""

from typing import Any

from torch import Tensor
from verl.trainer.distillation.losses import get_distillation_loss_fn
from verl.utils.metric import AggregationType, Metric

from verl_opd.config.objective import Objective
from verl_opd.core.comparison import truncated_forward_kl
from verl_opd.core.log_probs import bound_impossible
from verl_opd.integration.worker.micro_batch import MicroBatch
from verl_opd.integration.worker.seats import Seat


def per_token_registered_loss(
    batch: MicroBatch, seat: Seat, objective: Objective, actor_config: Any, distillation_config: Any
) -> Tensor:
    index = batch.index
    outputs = {"log_probs": seat.log_probs, "entropy": batch.outputs["entropy"]}
    if objective.registered_loss == "topk":
        ids, teacher = seat.scores.symbols.ids, seat.scores.symbols.log_probs
        student, floor = (
            seat.output("student_dist")[..., :-1],
            distillation_config.distillation_loss.log_prob_min_clamp,
        )
        outputs["distillation_losses"] = truncated_forward_kl(student, teacher, ids, floor)[0]
        outputs["student_mass"], outputs["teacher_mass"] = student.exp().sum(dim=-1), seat.output("teacher_mass")
    else:
        ids, teacher = index.at_live("responses")[..., None], seat.teacher_log_probs[..., None]

    data = batch.data.copy()
    data["teacher_ids"] = index.to_sequences(ids.clamp(min=0))
    data["teacher_logprobs"] = index.to_sequences(bound_impossible(teacher))
    data["old_log_probs"] = index.to_responses(seat.old_log_probs())
    per_token, metrics = get_distillation_loss_fn(objective.loss_mode)(
        config=actor_config,
        distillation_config=distillation_config,
        model_output={name: index.to_sequences(values) for name, values in outputs.items()},
        data=data,
    )
    for name, value in metrics.items():
        batch.diagnostics.add(name, value if isinstance(value, Metric) else Metric(AggregationType.MEAN, value))
    return index.whole.unpad(per_token.broadcast_to(index.whole.shape))
