"""The tiny models of `verl-opd selftest`, and the variants that only the tests need."""

import torch

from verl_opd.selftest.tiny_models import *  # noqa: F403
from verl_opd.selftest.tiny_models import VOCAB_SIZE, chat, load_model, make_tokenizer, save_model

BASE_STOP, NEW_STOP = 0, VOCAB_SIZE


def save_model_with_new_stop(folder, seed, new_tokens=1):
    """It has more ids than the others, and stops at its last."""
    save_model(folder, seed, vocab_size=VOCAB_SIZE + new_tokens, eos_token_id=NEW_STOP + new_tokens - 1)
    tokenizer = make_tokenizer()
    for token in ["<new_end>", "<newer_end>"][:new_tokens]:
        tokenizer.add_special_tokens({"eos_token": token})
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_steady_model(folder, seed):
    """Its predictions barely depend on the context, so that a student can learn them in a few steps."""
    model = load_model(save_model(folder, seed))
    model.model.embed_tokens.weight.data += 20 * torch.randn(model.config.hidden_size)
    model.save_pretrained(folder)
    return str(folder)


def save_gentle_model(folder, seed, **config):
    """For bf16, whose rounding the others' large weights would amplify to a tenth of the gradient."""
    model = load_model(save_model(folder, seed, initializer_range=0.08, **config))
    model.bfloat16().float().save_pretrained(folder)
    return str(folder)


def save_moe_model(folder, seed, **options):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    return save_model(folder, seed, model_type="qwen3_moe", **experts, **options)


def prompt_ids(text):
    tokenizer = make_tokenizer()
    return tokenizer.encode(tokenizer.apply_chat_template(chat(text), add_generation_prompt=True, tokenize=False))
