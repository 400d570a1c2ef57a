"""What it costs to compare by bytes, on one core: python benchmarks/alignment.py

The text is prose, arithmetic and code in equal parts. The teacher's top 64 are a real model's.

The rate covers both steps on the host: the answer in the teacher's tokens, and the bounds.
Each figure is a median of five rounds.
"""

import argparse
import random
import statistics
import time
import tracemalloc
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from verl_opd.core.bounds import nearest_target
from verl_opd.core.cells import Folding, score_cells
from verl_opd.core.comparison import DivergenceChoice, SamplingSpec, topk_outputs
from verl_opd.core.divergences import reverse_kl
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.symbols import SharedVocabulary, SymbolScores, top_symbols
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.projection import Projection, Projector
from verl_opd.teachers.alignment.token_bytes import read_token_bytes

ROOT = Path(__file__).parents[1]
MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
K, TOKENS, SHORT, LONG, WINDOW = 64, 30_000, 2_000, 20_000, 500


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
    """Answers at once from its second use on, which leaves the cost of all but the head."""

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
        line for page in sorted(ROOT.glob("docs/**/*.md")) for line in page.open() if line[0].isalpha()
    ).split()
    code = "".join(file.read_text() for file in sorted(ROOT.glob("verl_opd/core/**/*.py")))
    for part in range(160):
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


def scored_text(student: Model, teacher: Model) -> tuple[list[list[int]], list[list[int]], SymbolScores, LinearHead]:
    """Answers, their tokens for the teacher, its scores of them all, and the student's head at the first."""
    pair, text = VocabularyPair(student.tokens, teacher.tokens), student.tokens.encode(mixed_text())[:TOKENS]
    answers = [text[start : start + SHORT] for start in range(0, TOKENS, SHORT)]
    retokenized = [pair.retokenize(answer) for answer in answers]
    joined = [token for tokens in retokenized for token in tokens]
    vocabulary = SharedVocabulary(teacher.tokens.vocab_size, tuple(teacher.tokens.stop_ids), merge_stops=True)
    scores = top_symbols(teacher.head(joined), K, torch.tensor(joined), vocabulary)
    return answers, retokenized, scores, student.head(answers[0])


def on_the_device(head: Any, answer: list[int], found: Projection, folding: Folding, vocab_size: int) -> None:
    floors, bounds = replace(found.floors, ids=found.floors.ids.long()), found.bounds
    outputs = score_cells(head, torch.tensor(answer), floors.ids, bounds.folds, SamplingSpec(1, vocab_size), folding)
    cells, sampled = outputs["student_dist"], outputs["symbol_log_probs"]
    student = replace(floors, log_probs=cells[:, :-1], tail=cells[:, -1], sampled=sampled)
    target = nearest_target(floors, bounds, student, sampled, torch.arange(len(answer)) == 0)
    topk_outputs(student, target, outputs["overlap_ratio"], DivergenceChoice(reverse_kl))


def measure(name: str, student: Model, teacher: Model, rounds: int) -> None:
    answers, retokenized, scores, head = scored_text(student, teacher)
    ends = torch.tensor([0, *map(len, retokenized)]).cumsum(0).tolist()

    def joined(first: int, last: int) -> tuple[list[int], list[int], SymbolScores]:
        ours, theirs = ([token for each in side[first:last] for token in each] for side in (answers, retokenized))
        return ours, theirs, pieces(scores, ends[first], ends[last])

    # Splits are remembered, so each case says what text has gone before it.
    later = range((TOKENS - LONG) // SHORT, len(answers))
    cases = {
        f"The first {TOKENS - LONG:,} tokens, in answers of {SHORT:,}": [joined(n, n + 1) for n in range(later.start)],
        f"The next {LONG:,}, in answers of {SHORT:,}": [joined(n, n + 1) for n in later],
        f"The next {LONG:,}, in one answer": [joined(later.start, later.stop)],
    }
    (first, short, long), again, rates = cases, "That answer again", defaultdict(list)
    cases[again] = cases[long]
    torch.set_num_threads(1)
    for sequence in [(first, short), (first, long, again)] * rounds:
        pair = VocabularyPair(student.tokens, teacher.tokens)
        projector = Projector(pair)
        for its in sequence:
            spent = sum(seconds(pair.retokenize, each[0]) + seconds(projector.project, *each) for each in cases[its])
            rates[its].append(sum(len(each[0]) for each in cases[its]) / spent)

    whole, (answer, *_) = projector.project(*joined(0, len(answers))), joined(0, 1)
    shares = (f"{field} {value / TOKENS:.2f}" for field, value in whole.tally._asdict().items())
    on_device = ReplayedHead(head, {}), answer, projector.project(*joined(0, 1)), projector.folding, len(head.weight)
    device = statistics.median([seconds(on_the_device, *on_device) for _ in range(rounds + 1)][1:]) / SHORT
    print(
        f"\n{name}: tables in {seconds(Projector, pair):.1f} s; {1e6 * device:.0f} µs a token on the device;", *shares
    )
    print("| Text | Tokens a second (range) | Peak bytes a token |")
    for case, (example, *_) in cases.items():
        tracemalloc.start()
        projector.project(*example)
        peak = tracemalloc.get_traced_memory()[1] / len(example[0])
        tracemalloc.stop()
        rate = f"{statistics.median(rates[case]):,.0f} ({min(rates[case]):,.0f} to {max(rates[case]):,.0f})"
        print(f"| {case} | {rate} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, threads = parser.parse_args().rounds, torch.get_num_threads()
    models = {name: Model(path) for name, path in MODELS.items()}
    for ours, theirs in (models, reversed(models)):
        torch.set_num_threads(threads)
        measure(f"{ours} learns from {theirs}", models[ours], models[theirs], rounds)
