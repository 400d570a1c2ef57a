import re
from pathlib import Path


def peak_mib() -> float:
    """Of this process alone. `ru_maxrss` would start from what its parent held."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
