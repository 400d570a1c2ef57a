"""Tiny random models with a shared word-level tokenizer, and prompts for them."""

import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<eos>", "<start>", "<end>", "<unk>"]
BASE_STOP, CHAT_STOP = 0, 2
WORDS = ["user", "assistant", "system", "tool", "begin", "turn", "1", "2", *(f"w{number}" for number in range(84))]
# verl's agent loop for the Qwen family insists on these two tokens.
QWEN_WORDS = [*WORDS[:-2], "\n", "<|im_end|>"]
VOCAB_SIZE = len(SPECIAL) + len(WORDS)
NEW_STOP = VOCAB_SIZE
CHAT_TEMPLATE = (
    "{% for message in messages %}<start> {{ message['role'] }} {{ message['content'] }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)


def make_tokenizer(stop=CHAT_STOP, chat_template=CHAT_TEMPLATE, words=WORDS):
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIAL + words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([word for word in words if word.isspace()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIAL[stop], pad_token="<unk>")
    tokenizer.chat_template = chat_template
    return tokenizer


def save_model(folder, seed, *, stop=CHAT_STOP, chat_template=CHAT_TEMPLATE, words=WORDS, model_type="llama", **config):
    """Weights large enough that distributions are far from uniform, and from each other."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    tokens = {"vocab_size": VOCAB_SIZE, "eos_token_id": stop, "bos_token_id": None, "pad_token_id": None}
    settings = sizes | heads | tokens | {"initializer_range": 0.2, "tie_word_embeddings": False} | config
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
    make_tokenizer(stop, chat_template, words).save_pretrained(folder)
    return str(folder)


def save_model_with_new_stop(folder, seed):
    """It has one id more than the others, and stops at that."""
    save_model(folder, seed, vocab_size=VOCAB_SIZE + 1, eos_token_id=NEW_STOP)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<new_end>"})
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


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def make_prompts(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.sample(WORDS[8:], rng.randint(2, 7))) for _ in range(count)]


def chat(text):
    return [{"role": "user", "content": text}]


def prompt_ids(text):
    tokenizer = make_tokenizer()
    return tokenizer.encode(tokenizer.apply_chat_template(chat(text), add_generation_prompt=True, tokenize=False))


def save_prompts(path, prompts, **columns):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [chat(text) for text in prompts], **columns}), Path(path))
    return str(path)
