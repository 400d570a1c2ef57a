"""The releases that we work on, which an install with --no-deps does not enforce."""

import importlib.metadata
import re
import shlex
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tests.support.configs import config_with
from tests.support.runs import ROLLOUT, TEACHER, TINY
from verl_opd import releases
from verl_opd.config.guards import guard_evaluation, guard_generation
from verl_opd.config.guards.findings import Refused
from verl_opd.data.text_file import open_text
from verl_opd.errors import UserError

ROOT = Path(__file__).parents[2]


@pytest.fixture
def install(monkeypatch):
    chosen, version = {}, importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: chosen[name] if name in chosen else version(name))
    return chosen.update


def test_pyproject_has_the_tables_bounds():
    listed = re.search(r"^dependencies = \[(.*?)^]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    declared = {each.name: each.specifier for each in map(Requirement, re.findall(r'"(.+)"', listed)) if each.specifier}
    table = (releases.CHARDET, releases.PEFT, *releases.FOR_EVERY_LAUNCH)
    assert declared == {package.name: SpecifierSet(package.bounds) for package in table}


@pytest.mark.parametrize(
    ("package", "script"),
    [
        (releases.TRANSFORMERS, "install-lowest.sh"),
        (releases.TRANSFER_QUEUE, "install-lowest.sh"),
        (releases.TRANSFORMERS_FOR_VLLM, "install-lowest.sh"),
        (releases.PEFT, "install-lowest.sh"),
        (releases.TORCH, "install-stack.sh"),
        (releases.VLLM, "install-stack.sh"),
    ],
)
def test_a_script_installs_the_lowest_release(package, script):
    (lowest,) = (Version(each.version) for each in SpecifierSet(package.bounds) if each.operator == ">=")
    pins = re.findall(rf"{package.name}(?:==|_VERSION=)([\d.]+)", (ROOT / "scripts" / script).read_text(), re.I)
    assert lowest in map(Version, pins)
    assert package.problem(package.pinned) is None and not package.is_newer_than_tried(package.pinned)


def test_every_release_that_cannot_work_is_refused_with_its_command(guard, install):
    """As in a uv image that was built from verl's main branch, but for transformers."""
    install({"TransferQueue": "0.1.9.dev0", "filelock": "3.29.4", "transformers": "5.6.0", "pip": None})
    with pytest.raises(Refused) as refused:
        guard()
    uv = ["uv", "pip", "install", "--no-config", "--python", sys.executable]
    assert [shlex.split(text.split("run: ")[1]) for text in refused.value.refusals] == [
        [*uv, "transformers==5.9.0"],
        [*uv, "--no-deps", "TransferQueue==0.1.11"],
        [*uv, "filelock>=3.30"],
    ]
    assert "TransferQueue 0.1.9.dev0 is installed, and verl-opd needs TransferQueue>=0.1.10" in str(refused.value)


@pytest.mark.parametrize("command", [guard_evaluation, guard_generation])
def test_eval_and_generate_refuse_and_warn_too(command, inspector, install, files):
    paths = f"actor_rollout_ref.model.path={files['student']}", f"{TEACHER}.model_path={files['teacher']}"
    data = (f"data.{split}_files={files['answered']}" for split in ("train", "val"))
    config = config_with("algorithm=opd", "hardware=cpu", *TINY, *paths, *data)
    install({"torch": "2.99.0"})
    assert "never run with torch 2.99.0" in command(config, inspector)[2][-1]
    install({"transformers": "4.57.1"})
    with pytest.raises(Refused, match=r"pip install.* transformers==5\.9\.0"):
        command(config, inspector)


def test_a_build_counts_as_its_release_and_a_newer_one_is_named(guard, install):
    install({"torch": "2.11.0a0+eb65b36.nv26.2", "transformers": "5.3.0", "TransferQueue": "0.1.11.dev3"})
    assert "untested" not in guard().plan
    install({"transformers": "5.11.0"})
    assert (
        "never run with transformers 5.11.0 (the newest that we tried is 5.10.4). `verl-opd selftest`" in guard().plan
    )


def test_vllm_and_peft_matter_only_where_they_run(guard, install):
    install({"vllm": "0.20.2", "peft": "0.19.1", "transformers": "5.3.0"})
    assert "vllm" not in guard().plan
    with pytest.raises(Refused, match=r"peft 0\.19\.1 is installed"):
        guard("actor_rollout_ref.model.lora_rank=4")
    with pytest.raises(Refused, match=r"(?s)vllm 0\.20\.2 is installed.*vLLM needs transformers>=5\.5\.3"):
        guard(f"{ROLLOUT}.name=vllm")


def test_an_old_or_missing_chardet_stops_only_the_reading_of_text(guard, install, monkeypatch, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("A prompt")
    monkeypatch.setitem(sys.modules, "chardet", None)
    with pytest.raises(UserError, match="needs chardet, which is not installed"), open_text(file):
        pass
    install({"chardet": "5.2.0"})
    with pytest.raises(UserError, match=r"install.* 'chardet>=7\.8'"), open_text(file):
        pass
    assert "chardet" not in guard().plan
