"""The task with long answers, and its two tiny models, which learn it from scratch.

A prompt names four tables, a state and a count. The answer looks the state up that many times, with each step written
out among filler, and then once in a table that no prompt names. The student has learnt some false entries.
"""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, logging

BATCH, PROMPT_TOKENS, ANSWER_TOKENS = 16, 7, 190
_STATES, _PLACES, _TABLES_A_PLACE, _FILLERS, _COUNTS = 17, 4, 6, 8, range(24, 37)
_LAST_TABLE, _HELD_OUT = _PLACES * _TABLES_A_PLACE, 256
_SIZES = {"s": _STATES, "o": _LAST_TABLE, "n": _COUNTS.stop, "w": _FILLERS}
_WORDS = ["<pad>", "<eos>", "go", "ans", *(f"{kind}{n}" for kind, size in _SIZES.items() for n in range(size))]
_IDS = {word: number for number, word in enumerate(_WORDS)}
_MODELS = {"teacher": (64, 1400), "student": (48, 600)}  # the width, and the steps of pretraining

_facts = random.Random(11)
_TRUE = [_facts.sample(range(_STATES), _STATES) for _ in range(_LAST_TABLE + 1)]
_FALSE = [
    [(to + _facts.randrange(1, _STATES)) % _STATES if _facts.random() < 0.3 else to for to in row] for row in _TRUE
]


@dataclass(frozen=True)
class Question:
    tables: tuple[int, ...]
    state: int
    count: int

    @property
    def text(self) -> str:
        return " ".join([*(f"o{table}" for table in self.tables), f"s{self.state}", f"n{self.count}", "go"])

    def answer(self, draw: random.Random, is_mistaken: bool = False) -> list[str]:
        def look_up(table: int, state: int) -> int:
            chance = draw.random() if is_mistaken else 1
            return draw.randrange(_STATES) if chance < 0.1 else (_FALSE if chance < 0.9 else _TRUE)[table][state]

        words, state = [], self.state
        for left in range(self.count, 0, -1):
            state = look_up(table := self.tables[left % _PLACES], state)
            words += [f"n{left}", f"o{table}", f"s{state}"]
            words += [f"w{draw.randrange(_FILLERS)}" for _ in range(draw.randrange(3))]
        return [*words, "ans", f"s{look_up(_LAST_TABLE, state)}", "<eos>"]

    def is_solved_by(self, words: list[str]) -> bool:
        """Every step must be right, and the answer must stop."""
        given, right = (
            [w for w in each if w[0] != "w" and w != "<pad>"] for each in (words, self.answer(random.Random()))
        )
        return given == right


def questions(draw: random.Random, held_out: bool = False) -> Iterator[Question]:
    while True:
        tables = tuple(_TABLES_A_PLACE * place + draw.randrange(_TABLES_A_PLACE) for place in range(_PLACES))
        question = Question(tables, draw.randrange(_STATES), draw.choice(_COUNTS))
        if (zlib.crc32(question.text.encode()) % 10 == 0) == held_out:
            yield question


def training_prompts(seed: int, count: int) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": each.text}] for each in islice(questions(random.Random(1000 + seed)), count)]


def _encoded(texts: list[list[str]]) -> torch.Tensor:
    rows = [torch.tensor([_IDS[word] for word in words]) for words in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def model(name: str, folder: Path) -> str:
    if not (folder / name / "tokenizer.json").exists():
        _pretrain(name, folder / name)
    return str(folder / name)


def _pretrain(name: str, folder: Path) -> None:
    (width, steps), draw = _MODELS[name], random.Random(5)
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": len(_WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    model = LlamaForCausalLM(LlamaConfig(**shape, **ids, max_position_embeddings=256, initializer_range=0.06))
    optimizer, asked = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True), questions(draw)
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = 6e-3 * min(1, step / 30, (steps - step + 1) / (0.3 * steps))
        batch = _encoded([each.text.split() + each.answer(draw, name == "student") for each in islice(asked, 12)])
        logits = model(batch[:, :-1], use_cache=False).logits[:, PROMPT_TOKENS - 1 :]
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, PROMPT_TOKENS:], ignore_index=0).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    backend = Tokenizer(models.WordLevel(_IDS, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")
    tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    tokenizer.save_pretrained(folder)


def held_out_scores(folder: Path | str) -> dict[str, float]:
    """At temperature 1, in plain transformers."""
    logging.disable_progress_bar()
    torch.manual_seed(0)
    asked = list(islice(questions(random.Random(0), held_out=True), _HELD_OUT))
    prompts = _encoded([each.text.split() for each in asked])
    options = {"max_new_tokens": ANSWER_TOKENS, "do_sample": True, "top_k": 0, "eos_token_id": 1, "pad_token_id": 0}
    texts = AutoModelForCausalLM.from_pretrained(folder).generate(prompts, use_cache=True, **options)
    answers = ([_WORDS[token] for token in ids] for ids in texts[:, PROMPT_TOKENS:].tolist())
    return {"sampled": sum(map(Question.is_solved_by, asked, answers)) / len(asked)}
