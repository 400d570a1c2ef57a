"""Run with `-m slow -s` to see the figures."""

import json
import subprocess
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# getrusage would report the peak of the parent at the time of the fork.
PREPARE_AND_PRINT_PEAK = """
import re, sys
from verl_opd.cli.main import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_input(path, count):
    rows = (
        (f"Problem {n}: a train covers {n * 7919} km in {n % 97} hours. How fast does it go?", n) for n in range(count)
    )
    if path.suffix == ".parquet":
        questions, answers = zip(*rows, strict=True)
        pq.write_table(pa.table({"question": questions, "answer": answers}), path)
        return
    with open(path, "w") as file:
        if path.suffix == ".csv":
            file.write("question,answer\n")
            file.writelines(f"{question},{answer}\n" for question, answer in rows)
            return
        records = (json.dumps({"question": question, "answer": answer}) for question, answer in rows)
        file.write(f"[{','.join(records)}]" if path.suffix == ".json" else "\n".join(records))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("name", ["in.csv", "in.json", "in.jsonl", "in.parquet"])
def test_memory_stays_flat_from_100_000_to_1_000_000_rows(tmp_path, name):
    peaks = []
    for count in (100_000, 1_000_000):
        write_input(tmp_path / name, count)
        command = ["prepare", tmp_path / name, tmp_path / "out.parquet", "--val-size", "0.1"]
        start = time.monotonic()
        output = subprocess.check_output([sys.executable, "-c", PREPARE_AND_PRINT_PEAK, *command], text=True)
        peaks.append(int(output.split()[-1]) / 1024)
        print(f"\n{name}, {count:,} rows: {peaks[-1]:.0f} MiB, {time.monotonic() - start:.1f} s")
        assert pq.read_metadata(tmp_path / "out.parquet").num_rows == count * 9 // 10
    assert peaks[1] < 1.15 * peaks[0]
