"""Check `patches/` against a scratch copy of the installed verl, which is itself never changed.

Each patch's tests must fail on stock verl, pass with that patch alone, and pass with every patch applied.
"""

import argparse
import compileall
import gc
import importlib
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import pytest

PATCH_FOLDER = Path(__file__).resolve().parents[1] / "patches"

FORK = multiprocessing.get_context("fork")

ENVIRONMENT = {
    "VERL_USE_EXTERNAL_PLUGINS": "none",
    "VERL_USE_EXTERNAL_MODULES": "",
    "VERL_PLATFORM": "",
    "PYTEST_ADDOPTS": "",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    # Thread pools and CUDA do not survive a fork.
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}

# Most of the time that importing verl takes goes to these. They are imported once, and each test run is a fork.
SHARED_IMPORTS = (
    "torch",
    "torch.distributed.fsdp",
    "torch.nested._internal.ops",
    "torchdata.stateful_dataloader",
    "transformers.models.auto.processing_auto",
    "transformers.models.llama.modeling_llama",
    "aiohttp",
    "datasets",
    "fastapi",
    "hydra",
    "megatron.core.models.gpt.gpt_model",
    "peft",
    "ray.util.state",
    "tensordict",
    "transfer_queue",
    "uvicorn",
)


@dataclass(frozen=True)
class Outcome:
    test_file: str
    # "failed" is a failure in a test's body. One in an import or a fixture, or a skip, is "broken": it shows nothing.
    status: str
    reason: str = ""
    traceback: str = ""


class OutcomeRecorder:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self.outcomes.append(Outcome(report.fspath, "passed"))
        elif not report.passed:
            self._record(report, "failed" if report.when == "call" and report.failed else "broken")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report, "broken")

    def _record(self, report: pytest.TestReport | pytest.CollectReport, status: str) -> None:
        # The last exception named, since the failure of another process comes wrapped in its traceback.
        reasons = re.findall(r"^E +((?:\w+Error|Failed): .*|assert .*)", report.longreprtext, re.MULTILINE)
        self.outcomes.append(Outcome(report.fspath, status, reasons[-1] if reasons else "", report.longreprtext))


def copy_installed_verl(tree: Path) -> None:
    shutil.copytree(str(distribution("verl").locate_file("verl")), tree / "verl")


def git_apply(tree: Path, patches: Sequence[Path], *flags: str) -> None:
    # Below a repository's root, git would take the paths as that repository's and silently skip them all.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment["GIT_CEILING_DIRECTORIES"] = str(tree.parent)
    for patch in patches:
        if subprocess.run(["git", "apply", *flags, patch], cwd=tree, env=environment).returncode:
            sys.exit(f"{patch.name} does not apply to verl {distribution('verl').version}.")


def added_tests(patch: Path) -> list[str]:
    return re.findall(r"^\+\+\+ b/(tests/\S*test_\w+_on_cpu\.py)$", patch.read_text(), re.MULTILINE)


def run_tests(stock: Path, tested: Sequence[Path], applied: Sequence[Path]) -> list[Outcome]:
    """Run the tests of `tested` in a new process, which imports a copy of the verl in `stock` with `applied`."""
    test_files = [test_file for patch in tested for test_file in added_tests(patch)]
    with tempfile.TemporaryDirectory(dir=stock.parent) as folder:
        tree = Path(folder)
        # git replaces the files that it patches, so the links never write through to `stock`.
        shutil.copytree(stock / "verl", tree / "verl", copy_function=os.link)
        git_apply(tree, applied)
        git_apply(tree, [patch for patch in tested if patch not in applied], "--include=tests/*")
        with ProcessPoolExecutor(1, FORK) as process:
            return process.submit(_run_pytest, tree, test_files).result()


def _run_pytest(tree: Path, test_files: list[str]) -> list[Outcome]:
    os.chdir(tree)
    sys.path.insert(0, str(tree))
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    recorder = OutcomeRecorder()
    flags = ["--import-mode=importlib", "--continue-on-collection-errors", "--tb=short", "--color=no"]
    pytest.main([*flags, "-c", os.devnull, f"--rootdir={tree}", *test_files], plugins=[recorder])
    if "verl" in sys.modules and not Path(sys.modules["verl"].__path__[0]).is_relative_to(tree):
        raise RuntimeError(f"The tests ran against {sys.modules['verl'].__path__[0]}, not the scratch copy.")
    return recorder.outcomes


def report_failing(label: str, outcomes: list[Outcome]) -> bool:
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    broken = [outcome for outcome in outcomes if outcome.status == "broken"]
    print(f"  {label}: {len(failed)} of {len(outcomes)} tests fail")
    for reason in dict.fromkeys(outcome.reason[:110] for outcome in failed):
        print(f"    {reason}")
    for outcome in broken:
        print(outcome.traceback)
    return bool(failed) and not broken


def report_passing(label: str, outcomes: list[Outcome]) -> bool:
    others = [outcome for outcome in outcomes if outcome.status != "passed"]
    print(f"  {label}: {len(outcomes) - len(others)} of {len(outcomes)} tests pass")
    for outcome in others:
        print(outcome.traceback)
    return bool(outcomes) and not others


def import_shared_modules() -> None:
    os.environ.update(ENVIRONMENT)
    # Imports make millions of objects and next to no garbage, here and in the short-lived forks.
    gc.disable()
    for module in SHARED_IMPORTS:
        importlib.import_module(module)
    # verl lists the keys of this lazy table whenever it builds a model, which imports each of those configs.
    importlib.import_module("transformers").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.keys()
    # Otherwise each of verl's own collections would walk, and so copy, every object of those packages.
    gc.freeze()


def check(scratch: Path, selected: Sequence[Path], patches: Sequence[Path], jobs: int) -> list[str]:
    """Return the names of the checks of `selected` that went wrong."""
    import_shared_modules()
    # The copies keep the installed bytecode, and none lives long enough to use more.
    sys.dont_write_bytecode = True
    stock = scratch / "stock"
    copy_installed_verl(stock)

    wrong = []
    pool = ProcessPoolExecutor(jobs, FORK)
    try:
        # The two long runs go first, so that the short ones fill in around them.
        before = pool.submit(run_tests, stock, selected, [])
        together = pool.submit(run_tests, stock, selected, patches)
        alone = {patch: pool.submit(run_tests, stock, [patch], [patch]) for patch in selected}

        for patch in selected:
            print(patch.name, flush=True)
            test_files = added_tests(patch)
            stock_outcomes = [outcome for outcome in before.result() if outcome.test_file in test_files]
            if not report_failing("before", stock_outcomes):
                wrong.append(f"{patch.name} (before)")
            if not report_passing("after", alone[patch].result()):
                wrong.append(f"{patch.name} (after)")

        print("All patches", flush=True)
        if not report_passing("together", together.result()):
            wrong.append("all patches together")
    finally:
        pool.shutdown(cancel_futures=True)
    return wrong


def select(patches: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """Return the patches that `names` give by number, name or path, or all of them if there are no names."""
    selected = set()
    for name in names:
        wanted = Path(name).name.removesuffix(".patch").zfill(4)
        matches = [patch for patch in patches if wanted in (patch.stem, *patch.stem.split("-", 1))]
        if not matches:
            sys.exit(f"No patch in {PATCH_FOLDER} has the number or name {name!r}.")
        selected.update(matches)
    return sorted(selected or patches)


def apply_all(tree: Path, patches: Sequence[Path]) -> None:
    if (tree / "verl").exists():
        sys.exit(f"{tree / 'verl'} exists already. Remove it, or name another folder.")
    copy_installed_verl(tree)
    # On PYTHONPATH, a `tests` folder would mix with this project's.
    git_apply(tree, patches, "--exclude=tests/*")
    compileall.compile_dir(tree / "verl", quiet=1)
    print(f"Applied {len(patches)} patches to {tree / 'verl'}. Use it with PYTHONPATH={tree}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="PATCH", nargs="*", help="check only these, by number or name")
    parser.add_argument("--jobs", type=int, default=2, help="test runs side by side (default: %(default)s)")
    parser.add_argument("--apply-all", metavar="DIR", type=Path, help="leave a fully patched DIR/verl; run no tests")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.apply_all and arguments.names:
        parser.error("--apply-all applies every patch, and takes no names")
    patches = sorted(PATCH_FOLDER.glob("*.patch"))
    if arguments.apply_all:
        apply_all(arguments.apply_all.resolve(), patches)
        return
    selected = select(patches, arguments.names)
    with tempfile.TemporaryDirectory(prefix="verl-patches-") as scratch:
        wrong = check(Path(scratch).resolve(), selected, patches, arguments.jobs)
    if wrong:
        sys.exit(f"Wrong: {', '.join(wrong)}")
    print(f"Each of the {len(selected)} patches checked has a test that fails before it and passes after it.")


if __name__ == "__main__":
    main()
