"""Made-up models in which packed samples meet only past a length that their config names."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig, MistralForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from verl_opd.models.trial import ALONE, PACKED, PADDED, try_model

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


def looks_back(hidden, length):
    return hidden + torch.nn.functional.pad(hidden, (0, 0, length, 0))[:, : hidden.shape[1]]


def counts_chunks(hidden, length):
    return hidden * (1 + torch.arange(hidden.shape[1]) // length)[:, None]


def switches(hidden, length):
    return hidden * (2 if hidden.shape[1] > length else 1)


def model_that(effect, name):
    class MLP(LlamaMLP):
        def __init__(self, config):
            super().__init__(config)
            self.reach = getattr(config, name)  # under a name of its own

        def forward(self, hidden):
            return super().forward(effect(hidden, self.reach))

    class Model(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            for layer in self.model.layers:
                layer.mlp = MLP(config)

    return Model


def layout_of(kind, config, longest):
    with torch.device("meta"):
        skeleton = kind(config)
    trial = try_model(skeleton, "sdpa", longest)
    assert trial.is_conclusive, trial.why_packing
    return trial.packing


def test_such_a_model_leaks_only_in_a_long_row():
    model = model_that(looks_back, "memory_window")(LlamaConfig(**SIZES, memory_window=40))

    def last_logits(*lengths):
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        return model(positions % 32, position_ids=positions, use_cache=False).logits[0, -5:]

    assert torch.allclose(last_logits(11, 5), last_logits(5), atol=1e-6)
    assert not torch.allclose(last_logits(39, 5), last_logits(5), atol=1e-4)


@pytest.mark.parametrize(
    ("effect", "name", "longest", "layout"),
    [
        (looks_back, "memory_window", 1000, PADDED),
        (looks_back, "linear_conv_kernel_dim", 20_000, PADDED),
        (counts_chunks, "mamba_chunk_size", 1000, PADDED),
        (counts_chunks, "attention_chunk_size", 20_000, PADDED),
        (switches, "original_max_position_embeddings", 4096, PADDED),
        (switches, "original_max_position_embeddings", 4097, ALONE),  # padding then switches a short sample too
        (switches, "max_position_embeddings", 1000, PADDED),
    ],
)
def test_the_trial_passes_each_length_of_the_config(effect, name, longest, layout):
    rope = {"rope_parameters": DYNAMIC} if name == "max_position_embeddings" else {}
    assert layout_of(model_that(effect, name), LlamaConfig(**SIZES, **rope, **{name: 4096}), longest) == layout


@pytest.mark.parametrize(("longest", "layout"), [(4096, PACKED), (4097, ALONE)])
def test_a_rope_that_follows_positions_is_packed_until_a_sample_can_switch_it(longest, layout):
    config = LlamaConfig(**SIZES, rope_parameters=DYNAMIC, max_position_embeddings=4096)
    assert layout_of(LlamaForCausalLM, config, longest) == layout


@pytest.mark.parametrize("longest", [1000, 20_000])
def test_a_window_that_keeps_to_its_sample_is_packed(longest):
    assert layout_of(MistralForCausalLM, MistralConfig(**SIZES, num_key_value_heads=2), longest) == PACKED
