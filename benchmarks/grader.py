"""Grades real gold answers against themselves and against changed copies, and counts the processor seconds.

    python benchmarks/grader.py FILE [FILE ...] [--against CHECKOUT] [--answer-format NAME] [--show]

Each file is JSON Lines with an `answer`: a text, or a list whose first item is taken. Each distinct answer is boxed as
it is, and after one seeded change of each kind that fits it: a digit, its last digit, a sign, and an order. The changes
are made on the text, with no help from the grader, so a few leave the value as it was. `--show` prints those that
still score 1, to be read. Rows that have a `response`, a text or a list of them, have that graded as well.

`--against` also runs the grader of another checkout, and `--show` then prints the responses on which the two disagree.

The manual's figures are for MATH-500, OlympiadBench, Minerva, Gaokao 2023, AMC with AIME 2024, Omni-MATH's rule-based
subset and College Math, as copied in sail-sg/understand-r1-zero, QwenLM/Qwen2.5-Math and KbsdJames/omni-math-rule.
"""

import argparse
import json
import logging
import os
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_ROOT = Path(__file__).parents[1]
_TERM = r"((?:[^,&:()\[\]{}\\$]|\\[a-zA-Z]+(?<!\\right)(?<!\\left)(?<!\\end)(?<!\\begin)\b|\{[^{}]*\})+)"
# The order of a bare list or of a set says nothing, so those are left alone.
_ORDERED_PAIRS = [
    re.compile(pattern)
    for pattern in (
        rf"[(\[]{_TERM},{_TERM}",
        r"(\d+) *: *(\d+)",
        rf"{_TERM}&{_TERM}",
        r"(-?\d+)\s*\\\\\s*(-?\d+)",
        r"\\[dt]?frac *\{([^{}]+)\} *\{([^{}]+)\}",
        r"(\d)(\d)",
    )
]


class Case(NamedTuple):
    kind: str  # same, changed or response
    gold: str
    response: str


def changes(answer: str, draw: random.Random) -> Iterator[str]:
    def replaced(start: int, end: int, text: str) -> str:
        return answer[:start] + text + answer[end:]

    if digits := list(re.finditer("[0-9]", answer)):
        digit, last = draw.choice(digits), digits[-1]
        yield replaced(*digit.span(), draw.choice([other for other in "0123456789" if other != digit[0]]))
        yield replaced(*last.span(), "8" if last[0] == "9" else str(int(last[0]) + 1))
    if signs := list(re.finditer(r"[-+<>]|\\[lg]e(?!f)", answer)):
        sign = draw.choice(signs)
        yield replaced(*sign.span(), {"-": "+", "+": "-", "<": ">", ">": "<", r"\le": r"\ge"}.get(sign[0], r"\le"))
    elif first := re.search(r"(?:^|(?<=[=($\[]))\s*(?=[1-9]|0\.\d|\\d?frac|\\sqrt)", answer):
        yield replaced(*first.span(), "-")
    pairs = (pair for pattern in _ORDERED_PAIRS for pair in pattern.finditer(answer))
    if pair := next((pair for pair in pairs if pair[1].split() != pair[2].split()), None):
        yield replaced(pair.start(1), pair.end(2), pair[2] + answer[pair.end(1) : pair.start(2)] + pair[1])


def cases_of(path: Path) -> Iterator[Case]:
    seen = set()
    for row in map(json.loads, path.read_text().splitlines()):
        gold = str(row["answer"][0] if isinstance(row["answer"], list) else row["answer"]).strip()
        if gold and gold not in seen:
            seen.add(gold)
            yield Case("same", gold, _boxed(gold))
            for changed in dict.fromkeys(changes(gold, random.Random(gold))):
                yield Case("changed", gold, _boxed(changed))
        responses = row.get("response", [])
        for response in [responses] if isinstance(responses, str) else responses:
            yield Case("response", gold, response)


def _boxed(answer: str) -> str:
    """As a model writes it: without the dollar signs around it, and with the braces that the data forgot to close."""
    answer += "}" * (len(re.findall(r"(?<!\\)\{", answer)) - len(re.findall(r"(?<!\\)\}", answer)))
    bare = answer.strip("$ \n")
    return rf"So the result is \boxed{{{answer if '$' in bare or bare.endswith(chr(92)) else bare}}}."


def grade(checkout: Path, cases: list[Case], answer_format: str) -> tuple[list[float], float]:
    """The scores and the seconds, from a process that imports that checkout."""
    command = [sys.executable, __file__, "--answer-format", answer_format, "--grade-input"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    printed = subprocess.check_output(command, input=json.dumps(cases), env=environment, text=True)
    return json.loads(printed)


def grade_input(answer_format: str) -> None:
    from verl_opd.rewards.math import compute_score

    def seconds() -> float:
        processes = [psutil.Process(), *psutil.Process().children()]
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    logging.basicConfig(format="  %(message)s")
    cases = json.load(sys.stdin)
    compute_score("", r"\boxed{1+1}", "2")  # starts the grader
    start = seconds()
    scores = [compute_score("", response, gold, answer_format=answer_format) for _, gold, response in cases]
    print(json.dumps([scores, seconds() - start]))


def report(name: str, cases: list[Case], scores: list[float], seconds: float) -> None:
    counts = []
    for kind in dict.fromkeys(case.kind for case in cases):
        its = [score for case, score in zip(cases, scores, strict=True) if case.kind == kind]
        counts.append(f"{kind} {sum(its):,.0f} of {len(its):,}")
    print(f"{name}: score 1: {', '.join(counts)}; {seconds:.1f} s of processor time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--answer-format", default="tags_or_box")
    parser.add_argument("--show", action="store_true")
    parser.add_argument("--grade-input", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.grade_input:
        grade_input(options.answer_format)
    for path in options.files:
        cases = list(cases_of(path))
        scores, seconds = grade(_ROOT, cases, options.answer_format)
        report(path.name, cases, scores, seconds)
        others = scores
        if options.against:
            others, seconds = grade(options.against, cases, options.answer_format)
            report(f"{path.name} by {options.against}", cases, others, seconds)
        for case, score, other in zip(cases, scores, others, strict=True):
            usual = {"same": 1, "changed": 0, "response": other}[case.kind]
            if options.show and score != usual:
                print(f"  {case.kind} scores {score:.0f}: {case.gold[:300]!r} | {case.response[-300:]!r}")


if __name__ == "__main__":
    main()
