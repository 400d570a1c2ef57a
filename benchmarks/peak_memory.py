"""The memory of this process alone. `ru_maxrss` would start from what its parent held."""

import re
from pathlib import Path


def resident_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def peak_mib() -> float:
    return resident_bytes("VmHWM") / 2**20
