"""What it costs to compare by bytes, on one core: python benchmarks/alignment.py

The text is prose, arithmetic and code in equal parts. The teacher's top 64 are a real model's.
"""

import argparse
import random
import statistics
import time
import tracemalloc
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from verl_opd.core.cells import compare_cells
from verl_opd.core.comparison import DivergenceChoice, SamplingSpec
from verl_opd.core.divergences import reverse_kl
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.symbols import SharedVocabulary, SymbolScores, top_symbols
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.projection import Projector
from verl_opd.teachers.alignment.token_bytes import read_token_bytes

ROOT = Path(__file__).parents[1]
MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
K, TOKENS, LENGTHS, WINDOW = 64, 20_000, (2_000, 20_000), 500


class Model:
    def __init__(self, name: str) -> None:
        self.model, tokenizer = AutoModelForCausalLM.from_pretrained(name).float(), AutoTokenizer.from_pretrained(name)
        self.tokens = read_token_bytes(tokenizer, len(tokenizer), [tokenizer.eos_token_id])

    @torch.no_grad()
    def head(self, ids: list[int]) -> LinearHead:
        """It reads the text in windows, since GPT-2's context is short."""
        windows = torch.tensor([*self.tokens.stop_ids, *ids[:-1]]).split(WINDOW)
        hidden = torch.cat([self.model.base_model(window[None]).last_hidden_state[0] for window in windows])
        return LinearHead(hidden, self.model.lm_head.weight.detach())


@dataclass
class ReplayedHead:
    """Answers at once from its second use on, which leaves the cost of folding."""

    head: LinearHead
    found: dict[str, Any]

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            if method not in self.found:
                self.found[method] = getattr(self.head, method)(*arguments, **options)
            return self.found[method]

        return call


def mixed_text() -> bytes:
    rng, parts = random.Random(0), []
    prose = " ".join(
        line for page in sorted(ROOT.glob("docs/*.md")) for line in page.open() if line[0].isalpha()
    ).split()
    code = "".join(file.read_text() for file in sorted(ROOT.glob("verl_opd/core/**/*.py")))
    for part in range(120):
        pairs = [(rng.randrange(10_000), rng.randrange(1000)) for _ in range(9)]
        sums = "".join(f"{a} * {b} = {a * b}, so\n" for a, b in pairs)
        parts += [" ".join(prose[50 * part :][:50]), sums, code[240 * part :][:240]]
    return "\n".join(parts).encode()


def pieces(scores: SymbolScores, start: int, end: int) -> SymbolScores:
    return SymbolScores(*(getattr(scores, each.name)[start:end] for each in fields(scores)[:-1]))


def seconds(function: Any, *arguments: Any) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def measure(name: str, student: Model, teacher: Model, rounds: int) -> None:
    start = time.process_time()
    pair = VocabularyPair(student.tokens, teacher.tokens)
    projector, setup = Projector(pair), time.process_time() - start
    text = student.tokens.encode(mixed_text())[:TOKENS]
    # The long answer is the short ones joined, so that both hold the same tokens.
    short = [text[start : start + LENGTHS[0]] for start in range(0, TOKENS, LENGTHS[0])]
    retold = [pair.retokenize(answer) for answer in short]
    joined = [token for tokens in retold for token in tokens]
    vocabulary = SharedVocabulary(teacher.tokens.vocab_size, tuple(teacher.tokens.stop_ids), merge_stops=True)
    scores = top_symbols(teacher.head(joined), K, torch.tensor(joined), vocabulary)
    ends = torch.tensor([0, *map(len, retold)]).cumsum(0).tolist()
    cases = {
        LENGTHS[0]: [
            (y, x, pieces(scores, *ends[n : n + 2])) for n, (y, x) in enumerate(zip(short, retold, strict=True))
        ],
        LENGTHS[1]: [(text, joined, scores)],
    }
    students_head, sampling = student.head(text), SamplingSpec(1.0, student.tokens.vocab_size)
    heads = {
        length: [ReplayedHead(students_head.rows(at), {}) for at in torch.arange(TOKENS).split(length)]
        for length in LENGTHS
    }

    def fold(head: Any, answer: list[int], found: Any) -> None:
        cells = found.more.added_to(found.scores, torch.arange(len(answer)))
        compare_cells(head, torch.tensor(answer), *cells, sampling, projector.folding, K, DivergenceChoice(reverse_kl))

    def one_round(length: int) -> list[float]:
        spent = [0.0, 0.0, 0.0]
        for case, head in zip(cases[length], heads[length], strict=True):
            spent[0] += seconds(pair.retokenize, case[0])
            spent[1] += seconds(projector.project, *case)
            spent[2] += seconds(fold, head, case[0], projector.project(*case))
        return [1e6 * each / TOKENS for each in spent]

    torch.set_num_threads(1)
    times = [[one_round(length) for length in LENGTHS] for _ in range(rounds + 1)][1:]
    whole = projector.project(text, joined, scores)
    shares = whole.is_one_to_one, whole.more.is_inside, whole.more.counts > 0
    print(
        f"\n{name}: tables in {setup:.1f} s; one-to-one, inside, with more than k cells:",
        *(f"{each.float().mean():.0%}" for each in shares),
    )
    print("| Answer | Retokenize, µs a token | Cells | Tokens a second (range) | Peak bytes a token | Folding |")
    for column, length in enumerate(LENGTHS):
        retokenize, cells, folding = (statistics.median(each[column][part] for each in times) for part in range(3))
        rates = sorted(1e6 / sum(each[column][:2]) for each in times)
        tracemalloc.start()
        pair.retokenize(cases[length][0][0])
        projector.project(*cases[length][0])
        peak = tracemalloc.get_traced_memory()[1] / length
        tracemalloc.stop()
        rate = f"{statistics.median(rates):,.0f} ({rates[0]:,.0f} to {rates[-1]:,.0f})"
        print(f"| {length:,} | {retokenize:.1f} | {cells:.1f} | {rate} | {peak:,.0f} | {folding:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, threads = parser.parse_args().rounds, torch.get_num_threads()
    models = {name: Model(path) for name, path in MODELS.items()}
    for ours, theirs in (models, reversed(models)):
        torch.set_num_threads(threads)
        measure(f"{ours} learns from {theirs}", models[ours], models[theirs], rounds)
