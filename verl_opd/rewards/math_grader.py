"""The child process of the math reward: compares answers, under limits that the kernel enforces."""

import fcntl
import json
import logging
import os
import resource
import signal
import sys
from contextlib import suppress

from verl_opd.rewards.math_comparison import equivalent
from verl_opd.rewards.math_sentences import found_in

_MEMORY_LIMIT = 2 << 30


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
        accepted, answer, is_whole_response, timeout = json.loads(request)
        signal.setitimer(signal.ITIMER_PROF, timeout)
        answer = found_in(answer) if is_whole_response else answer
        verdict = any(_is_right(each, answer) for each in accepted)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies)


def _is_right(expected: str, answer: str) -> bool:
    try:
        return equivalent(expected, answer)
    except Exception:  # sympy raises errors of every kind at formulas that mean nothing
        return False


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
