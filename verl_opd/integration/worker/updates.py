"""Decides, on all ranks alike, whether a mini-batch's gradient is applied. verl has no hook before its step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from verl.utils.device import get_device_id

from verl_opd.errors import UserError
from verl_opd.integration.replacing import replaced
from verl_opd.integration.worker.loss import TrainingLoss
from verl_opd.runs.learning import RuinedWeights, Updates

_LARGEST = torch.finfo(torch.float16).max  # a sound model's weights are far smaller


class UpdateChecks:
    def __init__(self, engine: Any, loss: TrainingLoss) -> None:
        self._engine, self._loss = engine, loss
        self._forward_and_backward, self._step = engine.forward_backward_batch, engine.optimizer_step
        self.updates = Updates()
        self._any_token_counts = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            replaced(self._engine, "forward_backward_batch", self._checked_pass),
            replaced(self._engine, "optimizer_step", self._checked_step),
        ):
            yield

    def _checked_pass(self, *arguments: Any, **options: Any) -> Any:
        output = self._forward_and_backward(*arguments, **options)
        counts = sum(self._loss.take_token_counts(), torch.zeros(3, dtype=torch.long, device=get_device_id()))
        dist.all_reduce(counts)
        live, counted, not_a_number = counts.tolist()
        self._any_token_counts = counted > 0
        if 2 * not_a_number > live:  # at a few tokens, it may be the fault of one answer
            raise RuinedWeights("the student's log-probs are NaN")
        if self._loss.watched:
            faults = [None] * dist.get_world_size()
            dist.all_gather_object(faults, self._loss.fault())
            if any(faults):
                raise UserError(next(filter(None, faults)))
        return output

    def _checked_step(self) -> float:
        """Returns the gradient's norm, as verl's does."""
        engine = self._engine
        if not self._any_token_counts:  # momentum and weight decay would still move the weights
            self.updates.all_masked += 1
            engine.optimizer_zero_grad()
            return 0.0
        norm = self._step_if_useful()
        if norm is None:
            self.updates.zero_gradient += 1
            engine.optimizer_zero_grad()
            return 0.0
        if math.isfinite(norm):
            self.updates.applied += 1
            if _has_diverged(engine):
                raise RuinedWeights(f"an update left the student with weights that are NaN or above {_LARGEST:,.0f}")
        else:
            scaler = getattr(engine, "scaler", None)
            self.updates.not_finite += 1
            self.updates.rescaled += bool(scaler and scaler.get_scale() >= 1)
        return norm

    def _step_if_useful(self) -> float | None:
        """None for a gradient of 0. FSDP's step looks for NaN and infinity itself; Megatron's if it scales the loss."""
        engine, optimizer = self._engine, self._engine.optimizer
        if engine.engine_config.strategy != "megatron":
            gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        elif optimizer.config.fp16 or optimizer.config.loss_scale:  # preparing them here would unscale them twice
            gradients = [getattr(each, "main_grad", each.grad) for part in engine.module for each in part.parameters()]
        else:
            optimizer.prepare_grads()
            if not math.isfinite(norm := float(optimizer.get_grad_norm())):
                engine.optimizer_zero_grad()
                return norm
            return self._step() if norm else None
        # This usually ends at the first tensor.
        return self._step() if _on_any_rank(any(_shard(each).any() for each in gradients if each is not None)) else None


def _shard(tensor: Any) -> torch.Tensor:
    shard: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return shard


def _on_any_rank(holds: bool) -> bool:
    ranks = torch.tensor(int(holds), device=get_device_id())
    dist.all_reduce(ranks)
    return bool(ranks)


@torch.no_grad()
def _has_diverged(engine: Any) -> bool:
    parameters = [each for group in engine.optimizer.param_groups for each in group["params"]]
    if engine.engine_config.strategy != "megatron":  # FSDP's optimizer also holds the frozen weights
        parameters = [each for each in parameters if each.requires_grad]
    shards = [shard for shard in map(_shard, parameters) if shard.numel()]
    # The 2-norm bounds the largest weight, and on a CPU takes a fifth of the time.
    is_sound = any(float(torch.nn.utils.get_total_norm(shards, order)) <= _LARGEST for order in (2, math.inf))
    return _on_any_rank(not is_sound)
