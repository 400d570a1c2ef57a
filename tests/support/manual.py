"""Runs the commands of the manual's pages, on stand-ins for its models, data sets and run folders."""

import asyncio
import contextlib
import io
import json
import re
import shutil
import subprocess
import tempfile
from importlib.metadata import metadata
from pathlib import Path

import datasets
import pytest
from packaging.requirements import Requirement

from tests.support.tiny_models import make_prompts, save_model, save_prompts
from verl_opd.cli.main import main
from verl_opd.config.guards import guard_evaluation
from verl_opd.integration.generate import command as generate
from verl_opd.integration.launch.composing import compose_with_preset
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.integration.selftest.command import read_launch
from verl_opd.teachers.writing import Written

ROOT = Path(__file__).parents[2]
LAUNCH = "python -m verl.trainer.main_ppo"
MODELS = [
    *(f"Qwen/Qwen3-{size}" for size in ("1.7B-Base", "4B", "4B-Base", "8B", "32B")),
    *(f"Qwen/Qwen2.5-{size}" for size in ("1.5B", "Math-1.5B", "Math-7B")),
    *(f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "135M-Instruct", "360M-Instruct")),
    "openai-community/gpt2",
]
HUB_SETS = ["agentica-org/DeepScaleR-Preview-Dataset", "HuggingFaceH4/aime_2024", "HuggingFaceH4/MATH-500"]
# With no program on the path, bash hands each one to this function, which writes its words to descriptor 3.
_RECORDER = r"""
exec 3>&1 >/dev/null
cat() { command -p cat "$@"; }
command_not_found_handle() { printf '%s\0' "$@" $'\1' >&3; }
PATH=/nowhere
"""


def save_stand_ins(folder):
    prompts = make_prompts(512)
    rows = [{"problem": prompt, "answer": "1"} for prompt in prompts]
    for name in MODELS:
        save_model(folder / name, seed=0, max_position_embeddings=32768, vocab_size=128)
    for name in HUB_SETS:
        (folder / name).mkdir(parents=True)
        (folder / name / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in ("math_12k", "math_lvl3to5_8k"):
        saved = datasets.DatasetDict(train=datasets.Dataset.from_list(rows))
        saved.save_to_disk(folder / "understand-r1-zero/datasets/train" / name)
    columns = {"hint": prompts, "data_source": ["math", "code"] * 256, "difficulty": [1, 2] * 256}
    for name in ("train", "val"):
        save_prompts(folder / f"{name}.parquet", prompts, **columns)


def blocks(page, language="bash"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def save_python_files(page):
    """A Python block that starts with a file's name is a part of that file."""
    for name, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page.read_text(), re.DOTALL):
        with open(name, "a") as file:
            file.write(source)


def commands(script):
    """Each program's words, as bash expands them. Only bash's own commands and `cat` are carried out."""
    done = subprocess.run(["bash", "-euc", _RECORDER + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [words.split("\0") for words in done.stdout.split("\0\1\0")[:-1]]


def _really(words):
    return main(words[1:])


def _through_the_guards(words):
    return main(["check", *words[len(LAUNCH.split()) :]])


def _as_the_slurm_script_launches(words):
    """tests/test_slurm.py runs the script itself."""
    script = words.index("scripts/train.sbatch")
    options = dict(word.split("=") for word in words[1:script])
    assert (ROOT / words[script]).is_file()
    sizes = f"trainer.nnodes={options['--nodes']}", f"trainer.n_gpus_per_node={options['--gpus-per-node']}"
    return main(["check", *sizes, *words[script + 1 :]])


def _on_finished_runs(words):
    """No launch here trains, so a release's run stands in for each folder under runs/ while the command lasts."""
    folders = [Path(word.replace("*", "1")) for word in words if word.startswith("runs/") and not Path(word).suffix]
    with tempfile.TemporaryDirectory() as unpacked:
        shutil.unpack_archive(ROOT / "tests/e2e/released/b0331f3.tar.gz", unpacked)
        for folder in folders:
            shutil.copytree(Path(unpacked, "checkpoints/verl_opd/opd"), folder)
    status = _really([word.replace("*", "1") for word in words])
    for folder in folders:
        shutil.rmtree(folder)
    return status


def _generate_without_engines(words):
    async def write(prompt):
        return Written("w1", has_stopped=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generate, "_on_engines", lambda *given: asyncio.run(given[-1].through(write, 1)))
        return _really(words)


def _guard_evaluation(words):
    guard_evaluation(compose_with_preset([*words[2:], "hardware=cpu"]), VerlInspector())
    return 0


def _guard_selftest(words):
    read_launch(words[2:])
    return 0


def _read_requirements(words):
    for word in (each for each in words[2:] if not each.startswith("-")):
        requirement = Requirement(re.sub(r"^\.", "verl-opd", word))
        assert all(extra in metadata(requirement.name).get_all("Provides-Extra") for extra in requirement.extras)
    return 0


def _find_target(words):
    """Even a dry run would carry out the lines that call make again."""
    return 0 if set(words[1:]) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)) else 2


# How each command runs here, by its first words. A function gets all its words, and returns the exit status.
RUNNERS = {
    LAUNCH: _through_the_guards,
    "verl-opd check": _really,
    "verl-opd prepare": _really,
    "verl-opd report": _on_finished_runs,
    "verl-opd compare": _on_finished_runs,
    "verl-opd export": _on_finished_runs,
    "sbatch": _as_the_slurm_script_launches,
    "verl-opd generate": _generate_without_engines,
    "verl-opd eval": _guard_evaluation,
    "verl-opd selftest": _guard_selftest,
    "pip install": _read_requirements,
    "make": _find_target,
}


def run(script):
    """What each command printed. One that is unknown, or does not exit with 0, fails the test."""
    outputs = []
    for words in commands(script):
        runner = next((each for start, each in RUNNERS.items() if words[: len(start.split())] == start.split()), None)
        assert runner, f"RUNNERS does not say how to run {words}"
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
            status = runner(words)
        assert status == 0, f"{words} exited with {status}:\n{printed.getvalue()}"
        outputs.append(printed.getvalue())
    return outputs
