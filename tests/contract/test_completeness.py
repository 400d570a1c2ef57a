"""Whatever our source takes from verl is in the contract."""

import ast
import pkgutil

import pytest
import yaml

from tests.contract.conftest import INSTALLED
from tests.contract.private_names import PRIVATE, used_in
from tests.support.configs import leaves
from verl_opd.integration import plugin
from verl_opd.integration.contract import CLAUSES
from verl_opd.integration.contract.kinds import FSDP_DEFAULTS, MEGATRON_DEFAULTS, Either, Key, Name
from verl_opd.integration.contract.source import Tree
from verl_opd.paths import CONFIGS, PACKAGE

TREE = Tree(INSTALLED)
SEAMS = [
    each
    for clause in CLAUSES
    for seam in clause.seams
    for each in ((seam.first, seam.second) if isinstance(seam, Either) else (seam,))
]
NAMES = [seam for seam in SEAMS if isinstance(seam, Name)]


def test_at_most_twenty_private_names_remain_and_they_are_the_contracts():
    used = used_in(PACKAGE, INSTALLED)
    assert used.keys() == {part for seam in NAMES for part in seam.name.split(".") if PRIVATE.fullmatch(part)}
    assert len(used) <= 20


def test_each_way_to_use_a_private_name_is_found(tmp_path):
    (tmp_path / "integration").mkdir()
    (tmp_path / "integration" / "planted.py").write_text(
        "from verl.workers.rollout.base import _ROLLOUT_REGISTRY\n"
        "class Trainer(PPOTrainer):\n"
        "    def _step_once(self): return self._setup(), self._only_ours\n"
        "class Unrelated:\n"
        "    def _validate(self): return getattr(engine, '_is_lora'), group._master_port\n"
    )
    assert used_in(tmp_path, INSTALLED).keys() == {
        "_ROLLOUT_REGISTRY",
        "_step_once",
        "_setup",
        "_is_lora",
        "_master_port",
    }


def taken_from_verl(source):
    """Imported names, and the attributes of imported modules."""
    nodes, modules = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "verl":
            for alias in node.names:
                if TREE.path_of(inner := f"{node.module}.{alias.name}"):
                    modules[alias.asname or alias.name] = inner
                else:
                    yield node.module, alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "replaced":
            owner, name = (getattr(node.args[0], "id", None), getattr(node.args[1], "value", None))
            yield from [(modules[owner], name)] if owner in modules and name else []


def test_every_name_that_we_import_or_replace_is_listed():
    taken = {each for path in (PACKAGE / "integration").rglob("*.py") for each in taken_from_verl(path.read_text())}
    assert taken - {(seam.module, seam.name.partition(".")[0]) for seam in NAMES} == set()


def test_every_key_of_verls_that_our_configs_set_is_listed():
    verls = {key for file in (FSDP_DEFAULTS, MEGATRON_DEFAULTS) for key in leaves(TREE.defaults(file))}
    ours = {key for path in CONFIGS.rglob("*.yaml") for key in leaves(yaml.safe_load(path.read_text()))}
    listed = {seam.key for seam in SEAMS if isinstance(seam, Key)}
    assert {key for key in ours & verls if not key.endswith("_target_")} - listed == set()


@pytest.mark.parametrize(("module", "target"), (plugin._HOOKS | plugin._PRESET_HOOKS | plugin._CPU_HOOKS).items())
def test_each_hook_has_both_its_ends(module, target):
    """A hook on a module that is gone would never run, and say nothing."""
    assert callable(pkgutil.resolve_name(f"verl_opd.integration.{target}"))
    if module.partition(".")[0] == "verl":
        assert any(f"{getattr(seam, 'module', '')}.".startswith(f"{module}.") for seam in SEAMS)
