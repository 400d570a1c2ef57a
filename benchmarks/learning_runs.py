"""A folder of runs on the clock of `learning_clock`. What it already holds is not run again."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import learning_clock

HERE = Path(__file__).parent.resolve()


class Runs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def remembered(self, name: str, measure: Callable[[], Any]) -> Any:
        file = self.folder / f"{name}.json"
        if not file.exists():
            print(f"Running {name}", file=sys.stderr)
            file.write_text(json.dumps(measure()))
        return json.loads(file.read_text())

    def clocked(self, name: str, *command: object) -> dict[int, float]:
        clock, log = self.folder / f"{name}.clock", self.folder / f"{name}.log"
        clock.unlink(missing_ok=True)
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        variables = {learning_clock.ROOT: str(os.getpid()), learning_clock.FILE: str(clock), "PYTHONPATH": path}
        with open(log, "w") as file:
            finished = subprocess.run(
                [sys.executable, *map(str, command)], env=os.environ | variables, stdout=file, stderr=file
            )
        if finished.returncode:
            sys.exit(f"It failed; see {log}")
        return learning_clock.seconds_by_step(clock)

    def clocked_trl(self, name: str, **settings: object) -> dict[int, float]:
        return self.clocked(name, HERE / "learning_trl.py", *(f"--{key}={value}" for key, value in settings.items()))
