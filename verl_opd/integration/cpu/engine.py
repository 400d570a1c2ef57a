"""verl's FSDP engine, registered for CPUs."""

from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl

from verl_opd.integration.replacing import replaced


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuEngine(transformer_impl.FSDPEngineWithLMHead):
    def initialize(self) -> None:
        # verl offloads a forward-only model to pinned memory, which needs an accelerator.
        with replaced(transformer_impl, "CPUOffloadPolicy", lambda **options: None):
            super().initialize()

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        """There is nowhere to offload to."""
