"""What the selftest shows of a launch that fails."""

import sys

import pytest
from omegaconf import OmegaConf

from verl_opd.selftest.launching import LaunchFailed, launch, temporary_folders


def test_its_log_is_shown_without_secrets_and_nothing_is_left(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\ncat "$RAY_TMPDIR"/*.yaml; echo "$MY_TOKEN $OTHER"; touch "$TMPDIR/x"; exit 3\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    for name, value in {"MY_TOKEN": "exported-4711", "OTHER": "linked-4711", "RAY_TMPDIR": tmp_path / "ray"}.items():
        monkeypatch.setenv(name, str(value))
    variables = {"HF_TOKEN": "typed-4711", "API_KEY": "${oc.env:OTHER}", "PROXY": "http://me:4711@here", "OPEN": "seen"}
    with (
        pytest.raises(LaunchFailed, match="status 3") as failure,
        temporary_folders(tmp_path / "run", False) as folders,
    ):
        launch("first", OmegaConf.create({"env_vars": variables}), folders, starts_ray=True)
    assert "OPEN: seen" in str(failure.value) and "4711" not in str(failure.value)
    assert sorted(tmp_path.rglob("*")) == [python, tmp_path / "ray"]
