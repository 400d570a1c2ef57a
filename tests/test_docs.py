"""The manual's commands, on stand-ins for its models and data sets. A launch goes through `verl-opd check`."""

import asyncio
import json
import re
import runpy
import subprocess
import sys

import datasets
import pytest

from tests.support.batches import DenseBatch, run_loss, training_loss
from tests.support.plain_methods import published_files
from tests.support.tiny_models import make_prompts, save_model, save_prompts
from verl_opd.cli.main import main
from verl_opd.config.guards import guard_evaluation
from verl_opd.integration.generate import command as generate
from verl_opd.integration.launch.composing import compose_with_preset
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.paths import CONFIGS
from verl_opd.teachers.writing import Written

ROOT = CONFIGS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAUNCH = ["python", "-m", "verl.trainer.main_ppo"]
MODELS = [
    *(f"Qwen/Qwen3-{size}" for size in ("1.7B-Base", "4B", "4B-Base", "8B", "32B")),
    *(f"Qwen/Qwen2.5-{size}" for size in ("1.5B", "Math-1.5B", "Math-7B")),
    *(f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "135M-Instruct", "360M-Instruct")),
    "openai-community/gpt2",
]
HUB_SETS = ["agentica-org/DeepScaleR-Preview-Dataset", "HuggingFaceH4/aime_2024", "HuggingFaceH4/MATH-500"]


def blocks(page):
    return re.findall(r"```bash\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(script):
    """Bash expands them, and prints them instead of running them."""
    programs = ("python", "verl-opd", "pip", "make", "scripts/isolated")
    echo = "".join(f'{name}() {{ printf "%s\\0" {name} "$@"; echo; }}\n' for name in programs)
    printed = subprocess.run(["bash", "-euc", echo + script], capture_output=True, text=True, check=True).stdout
    return [line.split("\0")[:-1] for line in printed.splitlines()]


def generate_without_engines(arguments, capsys):
    async def write(prompt):
        return Written("w1", has_stopped=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generate, "_on_engines", lambda *given: asyncio.run(given[-1].through(write, 1)))
        assert main(arguments) == 0, capsys.readouterr().err


def run(script, capsys):
    plans = []
    for command in commands(script):
        if command[:3] == LAUNCH:
            main(["check", *command[3:]])
            plans.append(capsys.readouterr().out)
        elif command[:2] == ["verl-opd", "prepare"]:
            main(command[1:])
        elif command[:2] == ["verl-opd", "eval"]:
            guard_evaluation(compose_with_preset([*command[2:], "hardware=cpu"]), VerlInspector())
        elif command[:2] == ["verl-opd", "generate"]:
            generate_without_engines(command[1:], capsys)
    assert plans and all("verl-opd plan" in plan for plan in plans)
    return plans


@pytest.fixture(scope="module", autouse=True)
def stand_ins(tmp_path_factory):
    root, prompts = tmp_path_factory.mktemp("manual"), make_prompts(512)
    rows = [{"problem": prompt, "answer": "1"} for prompt in prompts]
    for name in MODELS:
        save_model(root / name, seed=0, max_position_embeddings=32768, vocab_size=128)
    for name in HUB_SETS:
        (root / name).mkdir(parents=True)
        (root / name / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in ("math_12k", "math_lvl3to5_8k"):
        saved = datasets.DatasetDict(train=datasets.Dataset.from_list(rows))
        saved.save_to_disk(root / "understand-r1-zero/datasets/train" / name)
    for name in ("train", "val"):
        save_prompts(
            root / f"{name}.parquet", prompts, hint=prompts, data_source=["math", "code"] * 256, difficulty=[1, 2] * 256
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(sys, "path", sys.path.copy())  # check adds its folder
        yield root


def save_python_files(page):
    """A Python block that starts with a file's name is a part of that file."""
    for name, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        with open(name, "a") as file:
            file.write(source)


def test_the_readme(capsys):
    save_python_files("README.md")
    (own,) = re.findall(r"Add `(\S+)` to the launch", (ROOT / "README.md").read_text())
    run("".join(blocks("README.md")), capsys)
    assert "weighted by mine.py:sure_teacher" in run(f"{blocks('README.md')[-1].rstrip()} {own}", capsys)[0]


def test_your_own_objective(capsys):
    save_python_files("docs/your-own-objective.md")
    script, batch = "".join(blocks("docs/your-own-objective.md")), DenseBatch.random(0)
    plans = run(script, capsys)
    assert len(plans) == 13 and not any("made-up" in plan or "padding" in plan for plan in plans)
    # The functions of the whole batch and the published methods take their steps on the real worker.
    for command in (each for each in commands(script) if "my_" in str(each) and "scope=batch" not in str(each)):
        loss = training_loss(*command[3:])
        _, gradient, _ = run_loss(loss, batch, batch.as_nested(loss.spec, ["advantages", "ref_log_prob"]))
        assert loss.fault() is None and gradient.isfinite().all() and gradient.any()
    assert [len(source.splitlines()) < 15 for source in published_files().values()] == [True] * 6
    runpy.run_path("test_objectives.py")["test_my_weights"]()


def test_the_overrides_in_the_tables_of_objectives(capsys):
    launch = blocks("README.md")[-1].rstrip() + " reward.custom_reward_function.path=pkg://verl_opd.rewards.math"
    listed = re.findall(r"`(algorithm=\w+ [^`]+)`", (ROOT / "docs" / "objectives.md").read_text())
    assert len(listed) == 9
    for overrides in listed:
        (plan,) = run(f"{launch} {overrides}", capsys)
        assert all("is not installed here" in line for line in plan.splitlines() if line.startswith("  warning")), plan


def test_the_quick_start(capsys, stand_ins, tmp_path, monkeypatch):
    (tmp_path / "HuggingFaceTB").symlink_to(stand_ins / "HuggingFaceTB")
    monkeypatch.chdir(tmp_path)
    run("".join(blocks("docs/quickstart.md")), capsys)


def test_the_recipes(capsys):
    plans = run("".join(blocks("docs/recipes.md")), capsys)
    assert len(plans) == len(list((CONFIGS / "recipe").glob("*.yaml")))
    assert (
        "does not fit"
        not in run("".join(blocks("docs/memory.md")).replace("verl-opd check", " ".join(LAUNCH)), capsys)[0]
    )


def test_the_teachers(capsys):
    save_python_files("docs/teachers.md")
    launch, *others = blocks("docs/teachers.md")
    expected = [
        "on 4 devices of its own",
        "in a pool of 2 devices",
        "at http://localhost:8000",
        "a moving average",
        "system Be brief.",
    ]
    expected += [r"This answer is wrong:\n[another answer]", "for data_source=code", "512 with teacher_model and big"]
    for more, words in zip([block for block in others if block.startswith("$")], expected, strict=True):
        assert words in run(f"{launch.rstrip()} {more}", capsys)[0]


def test_given_answers(capsys):
    (plan,) = run("".join(blocks("docs/given-answers.md")), capsys)
    assert "up to step 50; 0 of 512 answers will be cut" in plan


def test_fewer_rollouts(capsys):
    save_python_files("docs/fewer-rollouts.md")
    epochs, line, function = run("".join(blocks("docs/fewer-rollouts.md")), capsys)
    assert "4 gradient steps" in epochs and "old pass   skipped" in epochs
    assert "256 tokens in step 1, and 2,048 from step 100 on" in line and "by horizon.py:once_learnt" in function


def test_another_tokenizer(capsys):
    run("".join(blocks("docs/tokenizers.md")), capsys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
