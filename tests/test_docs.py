"""The manual: its commands succeed and print what it shows, its links lead somewhere, and it stays short."""

import re
import runpy
import shutil
import sys

import pytest

from tests.support.batches import DenseBatch, run_loss, training_loss
from tests.support.manual import LAUNCH, ROOT, blocks, commands, run, save_python_files, save_stand_ins
from tests.support.plain_methods import published_files
from verl_opd.paths import CONFIGS

README, DOCS = ROOT / "README.md", ROOT / "docs"
GUIDE, REFERENCE = DOCS / "guide", DOCS / "reference"
GUIDE_PAGES, PAGES = sorted(GUIDE.glob("*.md")), sorted(DOCS.rglob("*.md"))
# The lines that depend neither on a model's weights and size, nor on a run that has taken place.
STEADY_TOPICS = "objective|fields|teacher|rows|rollouts|old pass|reference|batch|given|horizon"
STEADY_LINE = re.compile(rf"^(?:  (?:{STEADY_TOPICS})  |Note: |Wrote \d+ row).*", re.MULTILINE)
TEACHER = "distillation.teacher_models.teacher_model"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    save_stand_ins(folder := tmp_path_factory.mktemp("manual"))
    return folder


@pytest.fixture
def readers_folder(stand_ins, tmp_path, monkeypatch):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])


def script_of(page):
    return "".join(blocks(page))


def plan_with(overrides):
    """That of the README's launch."""
    (plan,) = run(f"{blocks(README)[-1].rstrip()} {overrides}")
    return plan


@pytest.mark.parametrize("page", GUIDE_PAGES, ids=lambda page: page.name)
def test_the_guides_commands_succeed_and_print_what_it_shows(page, readers_folder, tmp_path):
    save_python_files(page)
    if page.name == "quickstart.md":  # it prepares its own
        (tmp_path / "train.parquet").unlink()
    outputs = run(script_of(page))
    printed = "".join(outputs)
    assert outputs and "made-up" not in printed and "does not fit" not in printed
    for line in STEADY_LINE.findall("".join(blocks(page, "text"))):
        assert line in printed


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("verl-opd prepare missing.csv out.parquet", "exited with 1"),
        (f"{LAUNCH} algorithm=opd distillation.tail=bucket", "exited with 1"),
        ("verl-opd report no_such_run", "exited with 1"),
        ("make no-such-target", "exited with 2"),
        ("ls -l", "does not say how to run"),
        ("scripts/no_such_script", "No such file"),
        ("verl-opd check $UNSET", "unbound variable"),
    ],
)
def test_a_wrong_command_is_noticed(script, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match=complaint):
        run(script)


def test_the_guide_launches_every_recipe():
    launches = [words for words in commands(script_of(GUIDE / "recipes.md")) if words[0] == "python"]
    recipes = [f"recipe={path.stem}" for path in (CONFIGS / "recipe").glob("*.yaml")]
    assert sorted(words[-1] for words in launches) == sorted(recipes)


def test_the_readme(readers_folder):
    save_python_files(README)
    (own,) = re.findall(r"Add `(\S+)` to the launch", README.read_text())
    run("".join(blocks(README)[:-1]))
    assert "weighted by mine.py:sure_teacher" in plan_with(own)


def test_the_example_objectives_train(readers_folder):
    """The functions of the whole batch and the published methods take their steps on the real worker."""
    for page in (GUIDE / "write-an-objective.md", REFERENCE / "your-own-objective.md"):
        save_python_files(page)
    launches, batch = commands(script_of(GUIDE / "write-an-objective.md")), DenseBatch.random(0)
    assert len(launches) == 4
    for words in [*launches, [*launches[0][:-2], "algorithm.token_weight.fn=my_objectives.py:forks"]]:
        loss = training_loss(*words[3:])
        _, gradient, _ = run_loss(loss, batch, batch.as_nested(loss.spec, ["advantages", "ref_log_prob"]))
        assert loss.fault() is None and gradient.isfinite().all() and gradient.any()
    runpy.run_path("test_objectives.py")["test_my_weight"]()


def test_the_references_objectives_pass_the_guards(readers_folder):
    page = REFERENCE / "your-own-objective.md"
    save_python_files(page)
    launch = blocks(GUIDE / "write-an-objective.md")[0].partition("\n\n")[0]
    plans = run(f"{launch}\n{script_of(page)}")
    assert len(plans) == 9 and not any("made-up" in plan or "padding" in plan for plan in plans)
    assert [len(source.splitlines()) < 15 for source in published_files().values()] == [True] * 6


def test_the_overrides_in_the_tables_of_objectives(readers_folder):
    listed = re.findall(r"`(algorithm=\w+ [^`]+)`", (REFERENCE / "objectives.md").read_text())
    assert len(listed) == 9
    for overrides in listed:
        plan = plan_with(f"reward.custom_reward_function.path=pkg://verl_opd.rewards.math {overrides}")
        assert all("is not installed here" in line for line in plan.splitlines() if line.startswith("  warning")), plan


def test_the_references_functions_for_a_prompt_and_a_horizon(readers_folder):
    for name in ("teachers.md", "fewer-rollouts.md"):
        save_python_files(REFERENCE / name)
    plan = plan_with(
        f"{TEACHER}.prompt_fn=prompts.py:warned actor_rollout_ref.rollout.n=4 {TEACHER}.system_prompt=\"'Be brief.'\" "
        "distillation.horizon.start=256 distillation.horizon.fn=horizon.py:once_learnt"
    )
    for words in (r"This answer is wrong:\n[another answer]", "system Be brief.", "by horizon.py:once_learnt"):
        assert words in plan


def links_of(page):
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in found]


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", target.read_text(), flags=re.S), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES} <= {target for target, _ in links_of(README)}


@pytest.mark.parametrize(("pages", "limit"), [(PAGES, 28_800), (GUIDE_PAGES, 7_000)], ids=["manual", "guide"])
def test_the_manual_stays_short(pages, limit):
    assert sum(len(page.read_text().split()) for page in pages) < limit
