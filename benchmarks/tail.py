"""How near each tail's gradient is to that of the whole vocabulary's reverse KL, on one core: python benchmarks/tail.py

A base student answers at temperature 1. An update of any size is a sum of groups of 500 sampled tokens.

The gradient is that of the summed loss at all the untrained student's weights, in fp32, with merged stop tokens. Every
size divides the same 8,000 tokens, so the means are over 16, 4 and 1 updates. With g the gradient and f that of
`support=full`, the relative error is |g - f| / |f|.
"""

import argparse
import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from verl_opd.core.comparison import DivergenceChoice, SamplingSpec, TeacherStates, compare
from verl_opd.core.divergences import reverse_kl
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.symbols import SharedVocabulary, top_symbols

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
K, LONGEST_ANSWER, SAMPLED_AT_ONCE = 64, 128, 48
CHOICES = {
    "full": DivergenceChoice(reverse_kl, support="full"),
    "bucket": DivergenceChoice(reverse_kl, tail="bucket"),
    "sampled": DivergenceChoice(reverse_kl, tail="sampled"),
}
TOPICS = [
    *("volcanoes", "the Roman Empire", "photosynthesis", "inflation", "jazz", "black holes", "chess", "vaccines"),
    *("baking bread", "the internet", "honey bees", "elections", "sleep", "bridges", "learning Spanish", "the ocean"),
]
ABOUT_A_TOPIC = [
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "List three facts about {}.",
    "What do people often get wrong about {}?",
    "Write an email to a friend about {}.",
    "Tell a short story that involves {}.",
]
ABOUT_NUMBERS = [
    "What is {} times {}? Show your steps.",
    "A train goes {} km in {} hours. How fast is it?",
    "Solve {}x + 7 = {} for x.",
    "Write a Python function that sums the numbers from 1 to {} that {} does not divide.",
]


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]


def prompts(seed: int) -> Iterator[str]:
    """A quarter are arithmetic and code."""
    rng = random.Random(seed)
    while True:
        texts = [form.format(topic) for form in ABOUT_A_TOPIC for topic in TOPICS]
        texts += [form.format(rng.randint(12, 99), rng.randint(2, 11)) for form in ABOUT_NUMBERS * 8]
        yield from rng.sample(texts, len(texts))


@torch.no_grad()
def sample_answers(student: Any, tokenizer: Any, stop_ids: tuple[int, ...], seed: int) -> Iterator[Answer]:
    torch.manual_seed(seed)
    texts = prompts(seed)
    while True:
        chats = [[{"role": "user", "content": text}] for text in itertools.islice(texts, SAMPLED_AT_ONCE)]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        untruncated = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
        written = student.generate(
            **inputs, **untruncated, max_new_tokens=LONGEST_ANSWER, eos_token_id=stop_ids, pad_token_id=stop_ids[0]
        )
        for row, mask in zip(written, inputs["attention_mask"].bool(), strict=True):
            prompt, tokens = row[: len(mask)][mask].tolist(), row[len(mask) :].tolist()
            end = next((place + 1 for place, token in enumerate(tokens) if token in stop_ids), len(tokens))
            yield Answer(prompt, tokens[:end])


def take_group(answers: Iterator[Answer], tokens: int) -> list[Answer]:
    """The last answer is cut to fit."""
    group = []
    while tokens:
        answer = next(answers)
        group.append(Answer(answer.prompt, answer.tokens[:tokens]))
        tokens -= len(group[-1].tokens)
    return group


def hidden_states(model: Any, group: list[Answer]) -> Tensor:
    """[T, H], at the positions that predict the answers' tokens."""
    inputs = [(torch.tensor([answer.prompt + answer.tokens[:-1]]), len(answer.tokens)) for answer in group]
    return torch.cat([model.base_model(ids, use_cache=False).last_hidden_state[0, -count:] for ids, count in inputs])


@torch.no_grad()
def scored_groups(
    student: Any,
    teacher: Any,
    tokenizer: Any,
    stop_ids: tuple[int, ...],
    sizes: list[int],
    seed: int,
    cache: Path | None,
) -> list[tuple[list[Answer], Tensor]]:
    """The groups of the largest update, each with the teacher's hidden states."""
    path = cache and cache / f"tail-{sizes[0]}-{sizes[-1]}-{seed}.pt"
    if path and path.exists():
        with torch.serialization.safe_globals([Answer]):
            return torch.load(path)
    answers = sample_answers(student, tokenizer, stop_ids, seed)
    groups = [take_group(answers, sizes[0]) for _ in range(sizes[-1] // sizes[0])]
    scored = [(group, hidden_states(teacher, group)) for group in groups]
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(scored, path)
    return scored


def gradients(
    student: Any, group: list[Answer], states: TeacherStates, vocabulary: SharedVocabulary
) -> dict[str, tuple[float, Tensor]]:
    """For each choice, the loss summed over the group's tokens, and its gradient at all the student's weights."""
    sampled = torch.tensor([token for answer in group for token in answer.tokens])
    scores = top_symbols(LinearHead(states.hidden, states.weight), K, sampled, vocabulary)
    head = LinearHead(hidden_states(student, group), student.lm_head.weight)
    found = {}
    for name, choice in CHOICES.items():
        outputs = compare(head, sampled, scores, SamplingSpec(1.0, vocabulary.size), vocabulary, choice, states)
        # The answers are fresh, so the tail's term needs no correction for the sampler.
        loss = (outputs["divergence"] + outputs.get("tail_term", 0)).sum()
        parts = torch.autograd.grad(loss, list(student.parameters()), retain_graph=True)
        found[name] = loss.item(), torch.cat([part.flatten() for part in parts])
    return found


def dot(first: Tensor, second: Tensor) -> float:
    """In pieces, since one fp32 sum of so many terms loses digits."""
    return sum(a.dot(b).item() for a, b in zip(first.split(1 << 16), second.split(1 << 16), strict=True))


class Updates:
    """Sums the groups into updates of one size, and keeps the figures of each."""

    def __init__(self, groups: int) -> None:
        self._groups, self._added = groups, 0
        self._sums: dict[str, tuple[float, Tensor]] = {}
        self.figures: dict[str, list[tuple[float, ...]]] = {name: [] for name in CHOICES if name != "full"}

    def add(self, found: dict[str, tuple[float, Tensor]]) -> None:
        for name, (loss, gradient) in found.items():
            before = self._sums.get(name)
            self._sums[name] = (before[0] + loss, before[1].add_(gradient)) if before else (loss, gradient.clone())
        self._added += 1
        if self._added % self._groups:
            return
        true_loss, true = self._sums.pop("full")
        for name, figures in self.figures.items():
            loss, gradient = self._sums.pop(name)
            along, squared = (dot(gradient, other) / dot(true, true) for other in (true, gradient))
            figures.append((along / squared**0.5, squared**0.5, (squared - 2 * along + 1) ** 0.5, loss / true_loss))


def print_table(updates: dict[int, Updates]) -> None:
    print("| Tokens | Updates | `tail` | Cosine | Norm ratio | Relative error | Share of the KL |")
    print("|---" * 7 + "|")
    for size, each in updates.items():
        for name, figures in each.figures.items():
            cosines, *others = zip(*figures, strict=True)
            spread = f" ({min(cosines):.3f} to {max(cosines):.3f})" if len(cosines) > 1 else ""
            cells = [f"{statistics.mean(cosines):.3f}{spread}", *(f"{statistics.mean(all_):.2f}" for all_ in others)]
            print(f"| {size:,} | {len(figures)} | `{name}` | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 2_000, 8_000], help="tokens an update")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the answers and the teacher's pass")
    arguments = parser.parse_args()
    group_size, sizes = min(arguments.sizes), sorted(arguments.sizes)
    if group_size < 1 or any(size % group_size for size in sizes):
        parser.error("--sizes must be positive multiples of the smallest of them")
    torch.set_num_threads(1)
    student, teacher = (AutoModelForCausalLM.from_pretrained(name).float().eval() for name in (STUDENT, TEACHER))
    tokenizer = AutoTokenizer.from_pretrained(TEACHER, padding_side="left")
    stop_ids = tuple(sorted({model.config.eos_token_id for model in (student, teacher)}))
    vocabulary = SharedVocabulary(student.config.vocab_size, stop_ids, merge_stops=True)

    groups = scored_groups(student, teacher, tokenizer, stop_ids, sizes, arguments.seed, arguments.cache)
    updates = {size: Updates(size // group_size) for size in sizes}
    for number, (group, hidden) in enumerate(groups, start=1):
        found = gradients(student, group, TeacherStates(hidden, teacher.lm_head.weight.detach()), vocabulary)
        for each in updates.values():
            each.add(found)
        kl = found["full"][0] / group_size
        print(f"{number}/{len(groups)}: KL {kl:.3f} a token, {time.process_time():.0f} CPU s", file=sys.stderr)
    print_table(updates)


if __name__ == "__main__":
    main()
