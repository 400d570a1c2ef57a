"""Stands for TransformerEngine's layers, under the names that it gives their parameters."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear, gather_from_sequence_parallel_region
from megatron.core.transformer import transformer_block
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention


def _norm_weight(config: Any, size: int) -> torch.nn.Parameter:
    if config.normalization != "RMSNorm" or config.layernorm_zero_centered_gamma:
        raise NotImplementedError("The stand-in for TransformerEngine has only the RMSNorm of Llama and Qwen.")
    weight = torch.nn.Parameter(torch.ones(size, dtype=config.params_dtype, device=torch.cuda.current_device()))
    weight.sequence_parallel = config.sequence_parallel  # has its gradient summed over the TP ranks
    return weight


class TENorm(torch.nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__()
        self.weight, self.eps = _norm_weight(config, hidden_size), eps

    def forward(self, states: Tensor) -> Tensor:
        return rms_norm(states, states.shape[-1:], self.weight, self.eps).clone()  # a pipeline cannot free a view


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = _norm_weight(config, input_size)
        self.return_layernorm_output = False

    def forward(self, states: Tensor, *_: Any, **__: Any) -> Any:
        normed = rms_norm(states, states.shape[-1:], self.layer_norm_weight, self.config.layernorm_epsilon)
        output, bias = super().forward(normed)
        return (output, bias, normed) if self.return_layernorm_output else (output, bias)


class Attention(torch.nn.Module):
    """Stands for flash attention on thd or sbhd inputs. Context-parallel ranks gather their keys and values."""

    def __init__(self, config: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        if config.window_size:
            raise NotImplementedError("The stand-in for TransformerEngine has no sliding window.")
        self.scale, self.dropout = softmax_scale, config.attention_dropout

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Any = None, **__: Any
    ) -> Any:
        ranks = parallel_state.get_context_parallel_world_size()
        if packed_seq_params is None:
            lengths = [len(query) * ranks]
        else:
            lengths = packed_seq_params.cu_seqlens_q_padded.diff().tolist()
            query, key, value = query[:, None], key[:, None], value[:, None]
        if ranks > 1:
            group = parallel_state.get_context_parallel_group()
            key, value = (gather_from_sequence_parallel_region(x.contiguous(), group=group) for x in (key, value))
        held = [_tokens_of_rank(lengths, rank, ranks) for rank in range(ranks)]
        (sequence, position), (keys_sequence, keys_position) = (
            held[parallel_state.get_context_parallel_rank()],
            torch.cat(held, dim=1),
        )
        visible = (sequence[:, None] == keys_sequence) & (position[:, None] >= keys_position)
        attended = scaled_dot_product_attention(
            *(x.permute(1, 2, 0, 3) for x in (query, key, value)),
            attn_mask=visible.to(query.device),
            dropout_p=self.dropout if self.training else 0.0,
            scale=self.scale,
            enable_gqa=True,
        ).permute(2, 0, 1, 3)
        return (attended.flatten(2) if packed_seq_params is None else attended[:, 0]).contiguous()


def _tokens_of_rank(lengths: list[int], rank: int, ranks: int) -> Tensor:
    """[2, tokens]: the sequence and the position of each. A rank has one early and one late chunk of a sequence."""
    tokens = []
    for sequence, length in enumerate(lengths):
        positions = torch.arange(length)
        if ranks > 1:
            chunks = positions.chunk(2 * ranks)
            positions = torch.cat([chunks[rank], chunks[-1 - rank]])
        tokens.append(torch.stack([torch.full_like(positions, sequence), positions]))
    return torch.cat(tokens, dim=1)


class _Layers(LocalSpecProvider):
    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return TELayerNormColumnParallelLinear

    def layer_norm(self, *_: Any, **__: Any) -> type:
        return TENorm

    def core_attention(self) -> type:
        return Attention


def install() -> None:
    gpt_layer_specs.TESpecProvider = _Layers
    gpt_layer_specs.TENorm = transformer_block.LayerNormImpl = TENorm
