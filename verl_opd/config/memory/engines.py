"""The bytes that one model takes on one rank of each training engine, at rest and at the peak of a pass."""

from dataclasses import dataclass
from typing import Any

from verl_opd.config.memory.shapes import FP32, Shape

_ADAM = 2 * FP32


def bytes_of(dtype: object) -> int:
    return FP32 if str(dtype) in ("fp32", "float32", "32") else 2


@dataclass(frozen=True)
class Load:
    """One micro-batch on one rank."""

    tokens: int
    attention: str
    longest: int  # the tokens that attend to each other: all, where samples are packed under a mask
    head: float  # the bytes of its tiles, or of its logits


@dataclass(frozen=True)
class OnFsdp:
    shape: Shape
    settings: Any  # an `fsdp_config`
    ranks: int
    trained: int = 0  # parameters
    recomputes: bool = False
    is_on_cpu: bool = False
    stays: bool = False  # on the card, though it is not trained

    @property
    def size(self) -> int:
        return bytes_of((self.settings.get("mixed_precision") or {}).get("param_dtype", "bf16"))

    @property
    def _shards(self) -> int:
        return self.settings.fsdp_size if 0 < self.settings.fsdp_size < self.ranks else self.ranks

    @property
    def _weights(self) -> float:
        return self.shape.parameters * bytes_of(self.settings.model_dtype) / self._shards

    @property
    def _optimizer(self) -> float:
        return 2 * self._gradients

    @property
    def _gradients(self) -> float:
        return self.trained * bytes_of(self.settings.model_dtype) / self._shards

    @property
    def _streams(self) -> bool:
        """verl keeps a model that is not trained on the host, and brings it over layer by layer."""
        return not (self.trained or self.stays) or self.settings.offload_policy

    @property
    def on_host(self) -> float:
        if self._streams:
            return self._weights + self._gradients + self._optimizer
        return self._offloaded + self.settings.optimizer_offload * self._optimizer

    @property
    def _offloaded(self) -> float:
        return self._weights if self.settings.param_offload and not (self._streams or self.stays) else 0

    @property
    def at_rest(self) -> float:
        return 0 if self._streams else self._weights + self._optimizer - self.on_host

    @property
    def _gathered(self) -> float:
        """The embeddings stay whole throughout. One layer is in use while the next one arrives."""
        layers = 3 if self.settings.reshard_after_forward else self.shape.layers
        return self.size * (self.shape.in_embeddings + layers * self.shape.per_layer)

    def _attention(self, load: Load) -> float:
        """In one layer, beyond what flash attention takes."""
        if load.attention.startswith("flash"):
            return 0
        per_pair = self.shape.heads * (FP32 + self.size) if load.attention == "eager" else self.size
        return load.tokens * (load.longest * per_pair + 2 * (self.shape.queries - self.shape.keys) * self.size)

    def in_pass(self, load: Load) -> float:
        """On top of `at_rest`."""
        in_body = load.tokens * self.shape.passing_through_layer(self.size) + self._attention(load)
        in_head = load.head + load.tokens * self.shape.width * self.size
        embeddings = self.size * self.shape.in_embeddings
        gathering = embeddings * (2 + (self._shards > 1) / self._shards)  # they arrive in a buffer, and are copied out
        return self._offloaded + max(self._gathered + in_body, embeddings + in_head, gathering)

    def in_update(self, load: Load) -> float:
        """On top of `at_rest`."""
        shape, is_whole = self.shape, self.trained >= self.shape.parameters
        layer = load.tokens * shape.saved_by_layer(self.size) + self._attention(load)
        inputs = load.tokens * shape.width * self.size
        saved = shape.layers * inputs + layer if self.recomputes else shape.layers * layer
        head_gradient = is_whole * shape.head * self.size
        in_head = saved - self.recomputes * layer + load.head + head_gradient + 4 * inputs
        in_body = saved + head_gradient + load.tokens * shape.passing_through_layer(self.size)
        # The embeddings' gradient is reduced in fp32, beside its own copy.
        at_the_end = is_whole * shape.in_embeddings * (self.size + FP32 * (1 + 1 / self._shards))
        # verl 0.9.0 and the main of August 2026 have no such key, and always put off the reduction.
        unsharded = self.settings.get("use_no_sync_for_gradient_accumulation", True) * self.trained * FP32
        in_backward = self._gathered + unsharded + max(in_head, in_body, at_the_end)
        if self._streams:
            return in_backward
        in_step = 0 if self.is_on_cpu else self._gradients  # on a GPU, AdamW works on all tensors at once
        return self.on_host + self._gradients + max(in_backward, in_step)


@dataclass(frozen=True)
class OnMegatron:
    shape: Shape
    settings: Any  # a `megatron` section, for its offloading
    parallel: Any  # the student's, which every model shares
    ranks: int
    trained: int = 0

    @property
    def size(self) -> int:
        return bytes_of(self.parallel.dtype)

    @property
    def _held(self) -> float:
        """The parameters of one rank."""
        parallel, experts = self.parallel, self.shape.in_experts
        tensor = parallel.tensor_model_parallel_size
        spread = parallel.expert_model_parallel_size * (parallel.expert_tensor_parallel_size or tensor)
        return (
            float((self.shape.parameters - experts) / tensor + experts / spread) / parallel.pipeline_model_parallel_size
        )

    @property
    def _trained_here(self) -> float:
        return self._held * self.trained / self.shape.parameters

    @property
    def _optimizer(self) -> float:
        return (FP32 + _ADAM) * self.trained / self.ranks  # the guards demand the distributed optimizer

    @property
    def on_host(self) -> float:
        return self.settings.param_offload * self.size * self._held + self.settings.optimizer_offload * self._optimizer

    @property
    def at_rest(self) -> float:
        gradients = 0 if self.settings.param_offload else FP32 * self._trained_here
        return self.size * self._held + gradients + self._optimizer - self.on_host

    def in_pass(self, load: Load) -> float:
        in_body = load.tokens * self.shape.passing_through_layer(self.size) / self.parallel.tensor_model_parallel_size
        return self.settings.param_offload * self.size * self._held + max(in_body, load.head)

    def in_update(self, load: Load) -> float:
        """The first of several stages holds as many micro-batches as there are stages, and so every layer's worth."""
        shape, tokens = self.shape, load.tokens / self.parallel.tensor_model_parallel_size
        layer, inputs = tokens * shape.saved_by_fused_layer(self.size), tokens * shape.width * self.size
        recomputes = self.parallel.override_transformer_config.get("recompute_granularity") == "full"
        saved = shape.layers * inputs + layer if recomputes else shape.layers * layer
        head = load.head + self.size * shape.head / self.parallel.tensor_model_parallel_size
        return self.on_host + self.settings.param_offload * FP32 * self._trained_here + saved + head
