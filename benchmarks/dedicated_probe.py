"""Loaded into the runs of `dedicated` through `model.external_lib`: measures the trainer while a batch is scored."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peak_memory import peak_mib

FILE = "scoring.json"


def measure_scoring(ranks: Any) -> None:
    score = ranks.score

    def measured(*arguments: Any) -> Any:
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        sent, before = psutil.net_io_counters().bytes_sent, peak_mib()
        result = score(*arguments)
        found = {"sent": psutil.net_io_counters().bytes_sent - sent, "before": before, "peak": peak_mib()}
        Path(os.environ["SPY_FOLDER"], FILE).write_text(json.dumps(found))
        return result

    ranks.score = measured


if host := sys.modules.get("verl_opd.integration.driver.host"):
    measure_scoring(host.VerlRanks)
