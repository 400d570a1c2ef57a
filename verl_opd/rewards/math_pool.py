"""Runs the maths grader in reusable child processes.

verl calls rewards from threads, where math-verify's alarm cannot be set, and no thread can be stopped in the middle of
9^9^9^9. A process can. These are plain subprocesses, because `multiprocessing` would fork a Ray actor or import its
main module again.
"""

import atexit
import json
import logging
import os
import queue
import subprocess
import sys
from contextlib import suppress

from verl_opd.errors import UserError

_LOGGER = logging.getLogger(__name__)
_MAX_GRADERS = 4
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from verl_opd.rewards.math_grader import serve; serve(int(sys.argv[1]))"
)


class GraderPool:
    """Starts graders as they are needed, and replaces those that the time limit ended."""

    def __init__(self, size: int = min(_MAX_GRADERS, os.cpu_count() or 1)) -> None:
        # Last in, first out: a second process starts only when two calls overlap.
        self._idle: queue.LifoQueue[_Grader | None] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def equivalent(
        self, expected: str | list[str], answer: str, timeout: float, is_whole_response: bool = False
    ) -> bool:
        """Whether the answer equals any expected one. The time limit is for all of them together."""
        grader = self._idle.get()
        try:
            if grader is None or not grader.alive():
                grader = _Grader()
            verdict = grader.ask(
                [expected] if isinstance(expected, str) else expected, answer, is_whole_response, timeout
            )
        finally:
            self._idle.put(grader)
        if verdict is None:
            _LOGGER.warning(
                "Comparing %.80r with %.80r ran out of time (%g s) or memory, so it scores 0.",
                answer,
                expected,
                timeout,
            )
        return bool(verdict)


class _Grader:
    def __init__(self) -> None:
        # Nothing is ever written to this pipe. It closes when this process dies, and that ends the grader.
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(watched), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[watched],
            )
        finally:
            os.close(watched)
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout
        atexit.register(self.close)
        if not self._replies.readline():
            self.close()
            raise UserError(
                "The math reward's grader did not start; its own error is printed above. "
                "Repair the install with `pip install --upgrade math-verify`."
            )

    def alive(self) -> bool:
        if self._process.poll() is not None:
            self.close()
        return self._process.returncode is None

    def ask(self, accepted: list[str], answer: str, is_whole_response: bool, timeout: float) -> bool | None:
        """The verdict, or None if the grader died over it."""
        reply = b""
        try:
            with suppress(BrokenPipeError):
                self._requests.write(json.dumps([accepted, answer, is_whole_response, timeout]).encode() + b"\n")
                self._requests.flush()
                reply = self._replies.readline()
        finally:
            if not reply:  # also when interrupted: its late reply would reach the next caller
                self.close()
        return json.loads(reply) if reply else None

    def close(self) -> None:
        atexit.unregister(self.close)
        self._process.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies, self._lifeline):
            with suppress(BrokenPipeError):
                pipe.close()
