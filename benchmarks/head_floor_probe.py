"""The floor, sampled while a case runs.

A shared or virtual core can halve its speed from one second to the next, so a floor that is timed before or after a
case says little about the core that the case got.
"""

import os
import threading
import time
from collections.abc import Callable
from statistics import harmonic_mean

_PAUSE_SECONDS = 0.25


class FloorProbe:
    """While entered, a thread on the caller's core times `block`, a small part of the floor, a few times a second."""

    def __init__(self, block: Callable[[], object]) -> None:
        self._block = block
        self._samples: list[float] = []
        self._warm, self._started, self._done = (threading.Event() for _ in range(3))
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # which the thread inherits
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()
        # The thread's own BLAS buffers must exist before the case's memory is measured.
        self._warm.wait()

    def __enter__(self) -> None:
        self._started.set()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def seconds_per_block(self) -> float:
        """Work done is speed summed over time, so it is the speeds that are averaged."""
        return harmonic_mean(self._samples)

    def _sample(self) -> None:
        try:
            self._block()
        finally:
            self._warm.set()
        self._started.wait()
        while True:
            start = time.thread_time()
            self._block()
            self._samples.append(time.thread_time() - start)
            if self._done.wait(_PAUSE_SECONDS):
                return
