"""The sizes of a model that decide its memory, and the bytes that a token takes in one of its layers."""

from dataclasses import dataclass
from typing import Any

import torch

FP32 = 4


@dataclass(frozen=True)
class Shape:
    parameters: int
    in_experts: int
    in_embeddings: int  # and in the head, unless the two are tied
    adapter_per_rank: int  # LoRA's parameters at rank 1, on all linear layers
    is_tied: bool
    layers: int
    vocab: int
    width: int
    heads: int
    queries: int  # the width of all heads together
    keys: int
    inner: int  # the MLP's width, over all the experts that one token visits
    norms_queries: bool
    positions: int  # 0 if the config names no limit
    is_quantized: bool

    @property
    def per_layer(self) -> float:
        return (self.parameters - self.in_embeddings) / self.layers

    @property
    def head(self) -> int:
        return self.vocab * self.width

    @property
    def key_heads(self) -> int:
        return max(1, self.heads * self.keys // self.queries)

    def saved_by_layer(self, size: int) -> float:
        """What transformers' layer keeps of one token for backward, at `size` bytes a number. Norms work in fp32."""
        norms = 2 * (FP32 + 2 * size) * self.width + self.norms_queries * (FP32 + size) * (self.queries + self.keys)
        return norms + size * (2 * self.queries + 2 * self.keys + 4 * self.inner)

    def saved_by_fused_layer(self, size: int) -> float:
        """The same with TransformerEngine's norms and activation."""
        norms = 4 * self.width + self.norms_queries * (self.queries + self.keys)
        return size * (norms + 2 * self.queries + 2 * self.keys + 3 * self.inner)

    def passing_through_layer(self, size: int) -> float:
        """The most that one token takes at once in a layer that keeps nothing."""
        return size * (4 * self.width + 3 * self.inner)

    def cached(self, size: int) -> int:
        """One token in an inference engine's cache."""
        return 2 * self.layers * self.keys * size


def shape_of(skeleton: Any) -> Shape:
    text = skeleton.config.get_text_config()

    def first(*names: str) -> int:
        values = (getattr(text, name, None) for name in names)
        return next((max(value) if isinstance(value, list) else int(value) for value in values if value), 0)

    embedding, head = skeleton.get_input_embeddings().weight, skeleton.get_output_embeddings().weight
    named, (vocab, width) = dict(skeleton.named_parameters()), embedding.shape
    heads = first("num_attention_heads") or 1
    head_width = first("head_dim") or width // heads
    inner = first("intermediate_size", "n_inner", "ffn_dim") or 4 * width
    if visited := first("num_experts_per_tok", "experts_per_token"):
        inner = visited * (first("moe_intermediate_size") or inner) + first("shared_expert_intermediate_size")
    linears = [
        module for module in skeleton.modules() if isinstance(module, torch.nn.Linear) and module.weight is not head
    ]
    return Shape(
        parameters=sum(weight.numel() for weight in named.values()),
        in_experts=sum(weight.numel() for name, weight in named.items() if ".experts." in name),
        in_embeddings=embedding.numel() + (0 if head is embedding else head.numel()),
        adapter_per_rank=sum(linear.in_features + linear.out_features for linear in linears),
        is_tied=head is embedding,
        layers=first("num_hidden_layers") or 1,
        vocab=vocab,
        width=width,
        heads=heads,
        queries=heads * head_width,
        keys=(first("num_key_value_heads") or heads) * head_width,
        inner=inner,
        norms_queries=any("q_norm" in name for name in named),
        positions=first("max_position_embeddings"),
        is_quantized=bool(getattr(skeleton.config, "quantization_config", None)),
    )
