"""The contract holds on the installed verl, sees each seam go, and lets harmless edits pass."""

import ast
import re
import shlex
from dataclasses import replace

import pytest

from tests.contract.conftest import INSTALLED
from tests.support.configs import config_with
from verl_opd.integration.contract import CLAUSES, Contract, trees
from verl_opd.integration.contract.clauses import Clause
from verl_opd.integration.contract.kinds import Either, Habit, Key, Name
from verl_opd.integration.contract.patterns import occurrences
from verl_opd.integration.contract.source import Definition, Module, Tree, nodes_around
from verl_opd.paths import PACKAGE
from verl_opd.releases import VERL_RELEASES

TRAINER = "trainer/ppo/v1/trainer_base.py"
BALANCE = Name("verl.trainer.ppo.v1.trainer_base", "PPOTrainer._balance_batch", ("batch", "metrics"))
IDENTIFIERS = ("name", "asname", "id", "attr")
SEAMS = list(dict.fromkeys(seam for clause in CLAUSES for seam in clause.seams))


@pytest.fixture(scope="module")
def tree():
    return Tree(INSTALLED)


def refusal(root, *seams, **clause):
    return Contract(root, [Clause(seams, **clause)]).refusal_for([clause.get("needed_by")])


def test_every_seam_holds_on_the_installed_verl_and_it_is_a_tested_tree(tree):
    assert [breach for seam in SEAMS if (breach := seam.breach(tree))] == []
    assert Contract(INSTALLED).untested is None


def remove(seam, tree, patch):
    """From the parsed tree, since parsing a file anew for each seam would take half a minute."""
    if isinstance(seam, Either):
        for each in (each for each in (seam.first, seam.second) if not each.breach(tree)):
            remove(each, tree, patch)
    elif isinstance(seam, Habit):
        module = tree.module(seam.module)
        for node in list(occurrences(seam.pattern, Definition(module, module.node))):
            patch.setattr(node, "__class__", ast.Pass)
    else:
        word = seam.name.rpartition(".")[2]
        while found := tree.find(seam.module, seam.name):  # a base may have it too
            nodes = nodes_around(Definition(found.module, found.module.node), word)
            places = [(node, field) for node in nodes for field in IDENTIFIERS if getattr(node, field, None) == word]
            assert places
            for node, field in places:
                patch.setattr(node, field, "gone")
            patch.delitem(vars(found.module), "bindings")


def label(seam):
    return label(seam.first) if isinstance(seam, Either) else getattr(seam, "pattern", None) or seam.name


def test_each_seam_in_the_code_is_missed_by_name(tree):
    for seam in (seam for seam in SEAMS if not isinstance(seam, Key)):
        assert seam.breach(tree) is None
        with pytest.MonkeyPatch.context() as patch:
            remove(seam, tree, patch)
            assert label(seam) in (seam.breach(tree) or ""), seam


def test_each_key_is_missed_by_name():
    tree = Tree(INSTALLED)
    for seam in (seam for seam in SEAMS if isinstance(seam, Key)):
        group = tree.defaults(seam.file)
        *path, name = seam.key.split(".")
        for part in path:
            group = group[part]
        value = group.pop(name)
        assert seam.breach(tree) == f"the config key {seam.key} is missing"
        group[name] = value


@pytest.mark.parametrize(
    ("parameters", "said"),
    [
        ("self, batch, metrics, extra=None, *, more=1, **rest", None),
        ("self, *arguments, **options", None),
        ("self, metrics, batch", "does not take batch as its parameter 1"),
        ("self, batch, *, metrics", "does not take metrics as its parameter 2"),
        ("self, batch, metrics, extra", "requires a parameter extra"),
        ("self, batch, metrics, *, extra", "requires a parameter extra"),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(copy_of_verl, edit, parameters, said):
    edit(TRAINER, "def _balance_batch(", f"def _balance_batch({parameters}): ...\n    def former(")
    found = refusal(copy_of_verl, BALANCE)
    assert f"PPOTrainer._balance_batch {said}" in found if said else found is None


def test_a_tree_without_its_formatting_and_comments_still_holds(tree):
    class Reformatted(Tree):
        def _read_module(self, name):
            whole = tree.module(name)
            return whole and Module(name, whole.path, ast.unparse(whole.node))

    reformatted = Reformatted(INSTALLED)
    assert [seam for seam in SEAMS if isinstance(seam, Habit) and seam.breach(reformatted)] == []


def test_a_comment_or_an_import_at_the_top_is_no_habit(copy_of_verl, edit):
    late = "from verl.trainer.ppo.v1 import get_trainer_cls"
    edit("trainer/main_ppo.py", f"        {late}", f"        # {late}")
    edit("trainer/main_ppo.py", "import hydra\n", f"import hydra\n{late}\n")
    assert late in refusal(copy_of_verl, Habit("verl.trainer.main_ppo", late, "asks"))


def test_helpers_may_move_to_the_module_of_a_later_main(copy_of_verl):
    former = copy_of_verl / "trainer/ppo/ray_trainer.py"
    later = former.rename(former.with_name("trainer_utils.py"))
    try:
        assert refusal(copy_of_verl, *(seam for seam in SEAMS if isinstance(seam, Either))) is None
    finally:
        later.rename(former)


def test_the_makefile_runs_the_trees_that_count_as_tested():
    listed = re.search(r"^VERL_TREES \?= (.*)", (PACKAGE.parent / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert listed == list(trees.TESTED.values()) and listed[: len(VERL_RELEASES)] == list(VERL_RELEASES)


def test_a_file_that_is_no_python_is_named(copy_of_verl, edit):
    edit(TRAINER, "class PPOTrainer", "<<<<<<< HEAD\nclass PPOTrainer")
    assert "verl.trainer.ppo.v1.trainer_base cannot be read as Python" in refusal(copy_of_verl, BALANCE)


@pytest.mark.parametrize(
    ("version", "since", "nearest"),
    [
        ("0.7.1", None, "0.9.0"),
        ("0.9.0.dev", None, "0.9.0"),
        ("0.9.0", "0.9.1", "0.9.1"),
        ("0.10.0.dev", None, "0.9.1"),
        ("ours", None, "0.9.1"),
    ],
)
def test_a_refusal_gives_the_command_for_the_nearest_version(copy_of_verl, edit, version, since, nearest):
    edit("version/version", trees.version_of(INSTALLED), version)
    text = refusal(copy_of_verl, replace(BALANCE, name="PPOTrainer.absent"), since=since)
    assert text.startswith(f"verl {version} in {copy_of_verl} lacks") and "PPOTrainer.absent is missing" in text
    command = shlex.split(text.split("run: ")[1])
    assert command[-1] == f"verl=={nearest}" and "--no-deps" in command
    assert ("--force-reinstall" in command) == (nearest == trees.version_of(INSTALLED))


def test_a_tree_is_tested_by_its_content_and_not_by_its_name(copy_of_verl, edit):
    edit("version/version", trees.version_of(INSTALLED), "0.10.0.dev")
    assert Contract(copy_of_verl).untested is None
    edit("version/version", "0.10.0.dev", "0.9.1")
    edit(TRAINER, "class PPOTrainer", "EDITED = True\nclass PPOTrainer")
    assert f"verl 0.9.1 in {copy_of_verl}" in Contract(copy_of_verl).untested


ROLLOUT, ACTOR = "actor_rollout_ref.rollout", "actor_rollout_ref.actor"
NEEDING = {
    "hardware=cpu": ["hardware=cpu"],
    "model_engine=megatron": ["model_engine=megatron"],
    "name=vllm": ["distillation.nnodes=1", "distillation.teacher_models.teacher_model.inference.name=vllm"],
    "name=sglang": [f"{ROLLOUT}.name=sglang"],
    "name=transformers": [f"{ROLLOUT}.name=transformers"],
    "an async": ["trainer.v1.trainer_mode=colocate_async"],
    "hybrid_engine": ["trainer.v1.trainer_mode=separate_async", "actor_rollout_ref.hybrid_engine=false"],
    "filter_groups": ["algorithm.filter_groups.enable=true"],
    "max_off_policy": ["trainer.v1.sampler.max_off_policy_threshold=null"],
    "gspo": [f"{ACTOR}.policy_loss.loss_mode=gspo"],
    "chunked": [f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.enable_chunked_prefill=false", "data.max_response_length=20000"],
}


@pytest.mark.parametrize(
    "runs", dict.fromkeys(each.needed_by for each in CLAUSES if each.needed_by), ids=lambda runs: runs.name
)
def test_a_seam_of_some_runs_refuses_only_those(runs):
    (overrides,) = (each for name, each in NEEDING.items() if name in runs.name)
    contract = Contract(INSTALLED, [Clause([Name("verl.absent", "anything")], runs)])
    other = "algorithm=opd", f"{ROLLOUT}.name=another"
    assert contract.refusal_of(config_with(*other)) is None
    assert f"{runs.name} needs it" in contract.refusal_of(config_with(*other, *overrides))
