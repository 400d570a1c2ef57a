"""A pytest plugin that counts the launches of training, with resumes, a sweep's trials and the selftest's runs."""

import os
import tempfile
from pathlib import Path

import pytest

MOST_SLOW_LAUNCHES = 70


def counting_variables():
    """For a command that has this folder on its PYTHONPATH."""
    modules = filter(None, [os.environ.get("VERL_USE_EXTERNAL_MODULES"), "launch_spy"])
    return {"VERL_USE_EXTERNAL_MODULES": ",".join(modules), "LAUNCH_LOG": os.environ.get("LAUNCH_LOG", os.devnull)}


class LaunchCount:
    """xdist's workers inherit the file's name, and leave the counting to their controller."""

    def __init__(self):
        self._launches, self._is_over = 0, False

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session):
        if not hasattr(session.config, "workerinput"):
            descriptor, os.environ["LAUNCH_LOG"] = tempfile.mkstemp(prefix="launches-")
            os.close(descriptor)

    def pytest_sessionfinish(self, session):
        if not hasattr(session.config, "workerinput"):
            log = Path(os.environ.pop("LAUNCH_LOG"))
            self._launches = len(log.read_text().splitlines())
            log.unlink()
            self._is_over = session.config.option.markexpr == "slow" and self._launches > MOST_SLOW_LAUNCHES
            if self._is_over:
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self._launches:
            terminalreporter.write_line(f"Launches of training: {self._launches}")
        if self._is_over:
            advice = "Add the new checks to a run that exists, or test them without Ray."
            terminalreporter.write_line(f"The slow tests may have {MOST_SLOW_LAUNCHES}. {advice}", red=True)
