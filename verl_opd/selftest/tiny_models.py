"""Tiny random models with a shared word-level tokenizer, and prompts for them."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<eos>", "<start>", "<end>", "<unk>"]
CHAT_STOP = 2
WORDS = ["user", "assistant", "system", "tool", "begin", "turn", "1", "2", *(f"w{number}" for number in range(84))]
# verl's agent loop for the Qwen family insists on these two tokens.
QWEN_WORDS = [*WORDS[:-2], "\n", "<|im_end|>"]
VOCAB_SIZE = len(SPECIAL) + len(WORDS)
CHAT_TEMPLATE = (
    "{% for message in messages %}<start> {{ message['role'] }} {{ message['content'] }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)


def make_tokenizer(
    stop: int = CHAT_STOP, chat_template: str | None = CHAT_TEMPLATE, words: list[str] = WORDS
) -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIAL + words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([word for word in words if word.isspace()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIAL[stop], pad_token="<unk>")
    tokenizer.chat_template = chat_template
    return tokenizer


def save_model(
    folder: Path,
    seed: int,
    *,
    stop: int = CHAT_STOP,
    chat_template: str | None = CHAT_TEMPLATE,
    words: list[str] = WORDS,
    model_type: str = "llama",
    **shape: Any,
) -> str:
    """Weights large enough that distributions are far from uniform, and from each other."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    tokens = {"vocab_size": VOCAB_SIZE, "eos_token_id": stop, "bos_token_id": None, "pad_token_id": None}
    settings = sizes | heads | tokens | {"initializer_range": 0.2, "tie_word_embeddings": False} | shape
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
    make_tokenizer(stop, chat_template, words).save_pretrained(folder)
    return str(folder)


def load_model(folder: Path | str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def save_adapter(folder: Path, base: Path | str, **options: Any) -> str:
    """As peft saves it, and far enough from 0 to matter."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    model = get_peft_model(load_model(base), LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def load_adapted(base: Path | str, adapter: Path | str) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(load_model(base), adapter, is_trainable=True).eval()


def make_prompts(count: int, seed: int = 0, words: list[str] = WORDS[8:]) -> list[str]:
    rng = random.Random(seed)
    return [" ".join(rng.sample(words, rng.randint(2, 7))) for _ in range(count)]


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def save_prompts(path: Path, prompts: Sequence[str], **columns: Any) -> str:
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [chat(text) for text in prompts], **columns}), Path(path))
    return str(path)
