"""The child process of the math reward: compares answers with math-verify, under limits that the kernel enforces."""

import fcntl
import json
import logging
import os
import re
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

from math_verify import parse, verify

_MEMORY_LIMIT = 2 << 30
# The typographic minus, the no-break space, and the full-width forms of ASCII.
_PLAIN_CHARACTERS = {0x2212: "-", 0xA0: " "} | {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_E_NOTATION = re.compile(r"([+-]?\d+(?:\.\d+)?)[eE]([+-]?\d{1,4})")
# Markdown's bold and a full stop, but not the dot of \right.
_DECORATION = re.compile(r"^\*\*|\*\*\.?$|(?<!\\right)(?<!\.)\.$")
_PERCENT_SIGN = re.compile(r"\\?%")
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]+(?:\{[A-Za-z\s]*\})?")
_SENTENCE = re.compile(r"[A-Za-z]{2,}:?\s+(?:[A-Za-z]{2,}|\$|\\\(|-?\d)")
_WORDS = re.compile(r"(?:\\text\w*\{)?\s*([A-Za-z][a-z]{3,}(?: [A-Za-z]+)*)\s*\}?\.?")


def equivalent(expected: str, answer: str) -> bool:
    # As formulas, words are products of letters, and anagrams would be equal.
    expected_words, answer_words = _WORDS.fullmatch(expected), _WORDS.fullmatch(answer)
    if expected_words and answer_words:
        return expected_words[1].lower() == answer_words[1].lower()
    return bool(verify(_parsed(expected), _parsed(answer), timeout_seconds=None))


def _parsed(text: str) -> list[Any]:
    text = _DECORATION.sub("", text.translate(_PLAIN_CHARACTERS))
    # math-verify cannot parse a percent sign in a box, and data sets write the answer to "what percent" both ways.
    text = _PERCENT_SIGN.sub("", text)
    if number := _E_NOTATION.fullmatch(text):  # as LaTeX, 4.5e33 would be 4.5 × e × 33
        text = rf"{number[1]} \times 10^{{{int(number[2])}}}"
    # Answer tags may hold a sentence, in which math-verify finds the result. Anything else is one formula.
    is_sentence = _SENTENCE.match(_LATEX_COMMAND.sub("#", text))
    return (is_sentence and parse(text, parsing_timeout=None)) or parse(rf"\boxed{{{text}}}", parsing_timeout=None)


def serve(lifeline: int) -> None:
    """Answer each line of standard input with one line, until the input ends."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's print must not pass for a reply
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off
    _set_up_limits(lifeline)
    # The parser and sympy load much on first use, which should not count against the first answer.
    equivalent(r"\frac{\sqrt{2}}{2} + x", r"x + \sin(\pi/4) + 1")
    print("ready", file=replies)
    for request in sys.stdin.buffer:
        expected, answer, timeout = json.loads(request)
        signal.setitimer(signal.ITIMER_PROF, timeout)
        verdict = equivalent(expected, answer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies)


def _set_up_limits(lifeline: int) -> None:
    # Unhandled, these signals end a process even inside a C call, where no Python handler or thread would get to run.
    # SIGPROF comes when the time is up, and SIGIO when the parent's end of the lifeline closes.
    fatal = (signal.SIGPROF, signal.SIGIO, signal.SIGPIPE)
    for number in fatal:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, fatal)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with suppress(ValueError):  # a lower limit is set already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
