"""The task with real models: SmolLM2-135M-Instruct can count, and must learn from 360M-Instruct to do just that.

A prompt asks for 14 or 15 numbers of three digits, which take 69 to 76 tokens.
"""

import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

BATCH, PROMPT_TOKENS, ANSWER_TOKENS = 4, 48, 80
_MODELS = {"student": "HuggingFaceTB/SmolLM2-135M-Instruct", "teacher": "HuggingFaceTB/SmolLM2-360M-Instruct"}
_HELD_OUT = 16

Chat = list[dict[str, str]]


def _ranges(seed: int, count: int, held_out: bool) -> list[range]:
    """A held-out range shares neither end with one that is trained on."""
    every = [range(first, first + length) for first in range(100, 980) for length in (14, 15)]
    kept = [each for each in every if each[0] % 5 == 0 and len(each) == 15]
    others = [each for each in every if each[0] % 5 != 0 and each[-1] % 5 != 4]
    return random.Random(seed).sample(kept if held_out else others, count)


def _chat(numbers: range) -> Chat:
    question = f"List all the numbers from {numbers[0]} to {numbers[-1]}, separated by commas."
    return [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": question}]


def training_prompts(seed: int, count: int) -> list[Chat]:
    return [_chat(numbers) for numbers in _ranges(1000 + seed, count, held_out=False)]


def model(name: str, folder: Path) -> str:
    return _MODELS[name]


@torch.inference_mode()
def held_out_scores(path: Path | str) -> dict[str, float]:
    """Exact, from one pass over each right answer: the list and a stop, with or without a full stop between."""
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(_MODELS["teacher"])
    scored = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    stop, chances = tokenizer.eos_token_id, {"sampled": 0.0, "greedy": 0.0}
    for numbers in _ranges(0, _HELD_OUT, held_out=True):
        prompt = tokenizer.apply_chat_template(_chat(numbers), add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(", ".join(map(str, numbers)) + ".")
        logits = scored(torch.tensor([prompt + answer]), logits_to_keep=len(answer) + 1).logits[0]
        policies = {"sampled": logits.softmax(dim=-1), "greedy": (logits == logits.amax(dim=-1, keepdim=True)).float()}
        for name, probs in policies.items():
            *listed, full_stop = probs[range(len(answer)), answer]
            chances[name] += float(torch.stack(listed).prod() * (probs[-2, stop] + full_stop * probs[-1, stop]))
    return {name: total / _HELD_OUT for name, total in chances.items()}
