"""Time-outs that pass when a test says so, and not when the machine is busy."""

import asyncio
import time


def skippable_clock(monkeypatch):
    """Gives `skip(seconds)`, which any thread may call to put the running event loop's clock forward."""
    skipped, running = 0.0, None

    def now(loop):
        nonlocal running
        running = loop
        return time.monotonic() + skipped

    def skip(seconds):
        nonlocal skipped
        skipped += seconds
        running.call_soon_threadsafe(lambda: None)  # wakes it

    monkeypatch.setattr(asyncio.BaseEventLoop, "time", now)
    return skip
