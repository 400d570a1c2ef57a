"""Our divergences as entries of verl's registry of distillation losses."""

from types import ModuleType
from typing import Any

from torch import Tensor

from verl_opd.core.divergences import DIVERGENCES
from verl_opd.integration.batch.response_index import ResponseIndex


def register(losses: ModuleType) -> None:
    settings = losses.DistillationLossSettings(names=list(DIVERGENCES), use_topk=True)
    losses.register_distillation_loss(settings)(per_token_divergence)


def shows_the_batch(loss_mode: str | None) -> bool:
    """Whether an entry of verl's registry other than ours may be called, which can read any column."""
    from verl.trainer.distillation.losses import DISTILLATION_LOSS_REGISTRY

    return DISTILLATION_LOSS_REGISTRY.get(loss_mode, per_token_divergence) is not per_token_divergence


def per_token_divergence(
    config: Any, distillation_config: Any, model_output: dict[str, Tensor], data: Any
) -> tuple[Tensor, dict[str, Any]]:
    """[B, R], from what was computed at the head."""
    if "divergence" not in model_output:
        # verl's own pass over the logits gives forward KL, whatever the mode is called.
        raise ValueError(f"The loss modes {', '.join(DIVERGENCES)} need a preset. Launch with algorithm=opd.")
    index = ResponseIndex(data)
    return index.whole.pad(index.live_outputs(model_output["divergence"])), {}
