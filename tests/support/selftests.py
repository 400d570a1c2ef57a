"""Starts the real `verl-opd selftest` in an empty folder, and reads what it printed and left."""

import re
import shlex
import sys
from pathlib import Path

import psutil

from tests.support.runs import SIMULATE, processes_in, require_isolation, spawn

_LINE = re.compile(r"^(ok|FAILED|skipped) +(\w+(?: [\w-]+)?) {2,}", re.MULTILINE)


class Selftest:
    def __init__(self, folder, temporary, overrides, python=None, simulate=None, env=None):
        """`python` starts Ray's workers, and `simulate` holds the flags for scripts/simulate.py."""
        require_isolation()
        self.folder, self.temporary, self._log = folder / "launch", Path(temporary), folder / "output"
        self.folder.mkdir()
        command = [*(python or [sys.executable]), "-m", "verl_opd", "selftest"]
        if simulate is not None:
            command = [sys.executable, str(SIMULATE), "--selftest", *simulate, "--python", shlex.join(python)]
        elif python:
            command.append(f"ray_kwargs.ray_init.runtime_env.py_executable='{shlex.join(python)}'")
        variables = {"RAY_TMPDIR": str(temporary), "HF_HOME": str(self.temporary / "hub")} | (env or {})
        self.process = spawn([*command, *overrides], variables, self.folder, self._log)

    def wait(self, status=0):
        assert self.process.wait(1500) == status, self.output
        print(self.output)
        return self

    @property
    def output(self):
        return self._log.read_text()

    def checks(self, verdict):
        return {name for found, name in _LINE.findall(self.output) if found == verdict}

    def assert_nothing_is_left(self):
        _, alive = psutil.wait_procs(processes_in(self.folder), timeout=5)
        assert not [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE]
        assert [*self.folder.iterdir(), *self.temporary.iterdir()] == []
