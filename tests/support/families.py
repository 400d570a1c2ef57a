"""Tiny random models of many families, each with what sets the family apart."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny_models import CHAT_STOP, VOCAB_SIZE, WORDS, make_tokenizer

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 256}
_DENSE = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = _DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}

# name in the docs: model type, settings
FAMILIES = {
    "Llama": ("llama", _DENSE),
    "Qwen2": ("qwen2", _DENSE),
    "Qwen3": ("qwen3", _DENSE),
    "Qwen3-MoE": ("qwen3_moe", _QWEN_EXPERTS),
    "Qwen3.5, text only": ("qwen3_5_text", _DENSE | _DELTA_NET),
    "Qwen3-Next": ("qwen3_next", _QWEN_EXPERTS | _DELTA_NET | {"shared_expert_intermediate_size": 16}),
    "Gemma 2": ("gemma2", _DENSE | _WINDOW | {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 3.0}),
    "Gemma 3": ("gemma3_text", _DENSE | _WINDOW),
    "Mistral": ("mistral", _DENSE | {"sliding_window": 4}),
    "Mixtral": ("mixtral", _EXPERTS),
    "Phi-3": ("phi3", {"intermediate_size": 32}),
    "Phi-3, past its short context": (
        "phi3",
        {"intermediate_size": 32, "original_max_position_embeddings": 12, "rope_parameters": _LONG_ROPE},
    ),
    "OLMo 2": ("olmo2", _DENSE),
    "DeepSeek-V3": (
        "deepseek_v3",
        _LATENT | _ROUTED | {"intermediate_size": 32, "moe_intermediate_size": 16, "num_key_value_heads": 2},
    ),
    "GLM-4": ("glm4", _DENSE),
    "GPT-OSS": ("gpt_oss", _EXPERTS | _WINDOW | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
    "Granite hybrid": (
        "granitemoehybrid",
        _EXPERTS | _MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    ),
    "LFM2": ("lfm2", _DENSE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "Cohere": ("cohere", _DENSE | {"logit_scale": 0.5}),
    "GPT-2": ("gpt2", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "GPT-NeoX": ("gpt_neox", {"intermediate_size": 32}),
    "OPT": ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32, "dropout": 0.0, "init_std": 0.2}),
}


def save_family(folder, name, seed=0, words=WORDS, **changes):
    model_type, settings = FAMILIES[name]
    torch.manual_seed(seed)
    tokens = {"vocab_size": VOCAB_SIZE, "eos_token_id": CHAT_STOP, "bos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **_SIZES | tokens | {"initializer_range": 0.2} | settings | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer(words=words).save_pretrained(folder)
    return str(folder)
