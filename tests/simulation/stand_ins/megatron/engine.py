"""verl's Megatron engine."""

import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.megatron.transformer_impl import MegatronEngineWithLMHead

from stand_ins import environment
from stand_ins.on_device import OnDevice

# Stands for fused kernels, which the bridges turn on: each is replaced by Megatron's own unfused code.
_UNFUSED = ("apply_rope_fusion", "gradient_accumulation_fusion", "moe_permute_fusion", "moe_grouped_gemm")


def _splits_on_host(dispatcher: Any, point: str, tokens_per_expert: Any = None) -> Any:
    """Stands for the copy on a side stream, and the event that the MoE dispatcher waits for."""
    for name in ("input_splits", "output_splits", "output_splits_tp"):
        if torch.is_tensor(splits := getattr(dispatcher, name)):
            setattr(dispatcher, name, splits.cpu().numpy())
    return tokens_per_expert if tokens_per_expert is None else tokens_per_expert.cpu()


@functools.cache
def _install() -> None:
    from megatron.core.transformer.enums import ModelType
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    from stand_ins.megatron import cuda, layers

    # Stands for the older Megatron that mbridge was written for.
    ModelType.encoder_and_decoder = None
    layers.install()
    importlib.import_module("stand_ins.megatron.bridge")
    cuda.install()
    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = _splits_on_host


@EngineRegistry.register(model_type="language_model", backend="megatron", device=environment.ENGINE_DEVICE)
class MegatronEngine(OnDevice, MegatronEngineWithLMHead):
    verl_module = MegatronEngineWithLMHead.__module__

    def __init__(self, *, engine_config: Any, **configs: Any) -> None:
        _install()
        engine_config.override_transformer_config.update(dict.fromkeys(_UNFUSED, False))
        if not os.environ[environment.BF16]:
            # Stands for exact arithmetic. The engine can compute in fp32, but its config refuses to.
            object.__setattr__(engine_config, "dtype", "float32")
        super().__init__(engine_config=engine_config, **configs)

    def _adam_states(self) -> Iterator[tuple[dict[str, Any], torch.Tensor, dict[str, torch.Tensor]]]:
        for part in self.optimizer.chained_optimizers:
            for group in part.optimizer.param_groups:
                yield from ((group, parameter, part.optimizer.state[parameter]) for parameter in group["params"])

    @torch.no_grad()  # in fp32 the optimizer's master weights are views of the parameters
    def load_checkpoint(self, *arguments: Any, **options: Any) -> None:
        """Stands for FusedAdam, which needs no state to load into, and counts its steps by group."""
        for _, parameter, state in self._adam_states():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            state.update(moments, step=torch.tensor(0.0))
        super().load_checkpoint(*arguments, **options)
        for group, _, state in self._adam_states():
            state["step"] = torch.tensor(float(group["step"]))
