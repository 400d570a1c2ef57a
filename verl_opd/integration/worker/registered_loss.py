"""Calls a user's entry of verl's distillation registry with the inputs that verl's own trainer would give it."""

from typing import Any

from torch import Tensor
from verl.trainer.distillation.losses import get_distillation_loss_fn
from verl.utils.metric import AggregationType, Metric

from verl_opd.config.objective import Objective
from verl_opd.core.comparison import truncated_forward_kl
from verl_opd.core.log_probs import bound_impossible
from verl_opd.integration.batch.batch_layout import TEACHER_SCORES, nested
from verl_opd.integration.worker.micro_batch import MicroBatch


def per_token_registered_loss(
    batch: MicroBatch, objective: Objective, actor_config: Any, distillation_config: Any
) -> Tensor:
    layout = batch.layout
    outputs = {"log_probs": batch.symbol_log_probs, "entropy": batch.outputs["entropy"]}
    if objective.registered_loss == "topk":
        ids, teacher = (layout.padded(TEACHER_SCORES[name]) for name in ("ids", "log_probs"))
        student, floor = (
            batch.outputs["student_dist"][..., :-1],
            distillation_config.distillation_loss.log_prob_min_clamp,
        )
        outputs["distillation_losses"] = truncated_forward_kl(student, teacher, ids, floor)[0]
        outputs["student_mass"], outputs["teacher_mass"] = student.exp().sum(dim=-1), batch.outputs["teacher_mass"]
    else:
        ids, teacher = layout.padded("responses")[..., None], batch.teacher_log_probs[..., None]

    data = batch.data.copy()
    data["teacher_ids"] = layout.to_sequences(ids.clamp(min=0))
    data["teacher_logprobs"] = layout.to_sequences(bound_impossible(teacher))
    old = zip(batch.old_symbol_log_probs(), layout.response_lengths.tolist(), strict=True)
    data["old_log_probs"] = nested([row[:length] for row, length in old])
    per_token, metrics = get_distillation_loss_fn(objective.loss_mode)(
        config=actor_config,
        distillation_config=distillation_config,
        model_output={name: layout.to_sequences(values) for name, values in outputs.items()},
        data=data,
    )
    for name, value in metrics.items():
        batch.diagnostics.add(name, value if isinstance(value, Metric) else Metric(AggregationType.MEAN, value))
    return per_token
