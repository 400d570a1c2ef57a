"""Imports run one way, towards `core`, and only `integration` touches the frameworks."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from verl_opd.paths import PACKAGE
from verl_opd.teachers.placements import PLACEMENTS

FRAMEWORKS = {"verl", "ray", "transfer_queue", "hydra", "tensordict", "megatron"}
# A part may import those of earlier lines.
LAYERS = [
    {"core", "errors", "paths", "releases", "secrecy", "whole_file"},
    {"user_functions", "models", "services"},
    {"objectives", "data"},
    {"chat", "testing"},
    {"teachers", "environments", "runs", "rewards"},
    {"config", "report", "demo", "generation"},
    {"selftest", "comparison", "export"},
    {"training"},
    {"integration"},
    {"cli"},
    {"__main__"},
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imports_of(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def height(part):
    return next(number for number, layer in enumerate(LAYERS) if part in layer)


@pytest.mark.parametrize("module", [module for module in MODULES if module != "verl_opd"])
def test_imports(module):
    part, names = module.split(".")[1], [name.split(".") for name in imports_of(module)]
    outside = {name[0] for name in names} - set(sys.stdlib_module_names) - {"verl_opd"}
    assert part == "integration" or not outside & FRAMEWORKS
    assert part not in ("core", "objectives", "testing") or outside <= {"torch", "triton"}
    assert "triton" not in outside or module.startswith("verl_opd.core.heads.triton_")
    assert all(name[1] == part or height(name[1]) < height(part) for name in names if name[0] == "verl_opd")


def test_there_is_no_import_cycle():
    graph = {module: set(imports_of(module)) & MODULES.keys() for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def modules_with(is_sought):
    trees = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}
    return {module.removeprefix("verl_opd.") for module, tree in trees.items() if any(map(is_sought, ast.walk(tree)))}


def comparing(*words):
    return modules_with(lambda node: isinstance(node, ast.Compare) and any(word in ast.unparse(node) for word in words))


def test_only_their_own_modules_branch_on_reverse_weight_or_a_placements_name():
    assert comparing("reverse_weight") == {"core.divergences"}
    assert comparing(*map(repr, PLACEMENTS)) == set()


def test_an_untyped_config_is_taken_only_where_verl_dictates_the_signature():
    def is_untyped_config(node):
        return isinstance(node, ast.arg) and ast.unparse(node) == "config: Any"

    called_by_verl = (
        "registries.estimators",
        "registries.loss_modes",
        "transformers_rollout.replica",
        "transformers_rollout.server",
    )
    assert modules_with(is_untyped_config) == {f"integration.{name}" for name in called_by_verl}


def test_no_class_joins_two_that_hold_state():
    """Protocols and generics hold none, and exceptions only their message."""

    def stateful(bases):
        return [name for name in map(ast.unparse, bases) if not re.match(r"(Protocol|Generic|ABC)\b|\w*Error$", name)]

    def joins_two(node):
        is_made_by_type = isinstance(node, ast.Call) and ast.unparse(node.func) == "type" and len(node.args) == 3
        if is_made_by_type:
            return not isinstance(node.args[1], ast.Tuple) or len(node.args[1].elts) > 1
        return isinstance(node, ast.ClassDef) and len(stateful(node.bases)) > 1

    def stores_on_self(node):
        return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)

    # That class only forwards, to the one object that it adds to verl's worker.
    assert modules_with(joins_two) == {"integration.worker.actor"}
    forwarder = ast.parse(MODULES["verl_opd.integration.worker.actor"].read_text())
    assert [node.attr for node in ast.walk(forwarder) if stores_on_self(node)] == ["opd"]


@pytest.mark.slow
def test_mypy_catches_each_misspelt_attribute_in_training(tmp_path):
    """The last name of every chain such as `self._loop.step` is misspelt at once.

    Not where a variable gets its type, since that error would hide all later ones.
    """
    arguments, planted = [], set()
    for path in sorted((PACKAGE / "training").glob("[!_]*.py")):
        tree = ast.parse(path.read_text())
        reads = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)]
        sources = [
            node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute | ast.Assign | ast.NamedExpr)
        ]
        sources += [node.iter for node in ast.walk(tree) if isinstance(node, ast.For | ast.comprehension)]
        spared = {part for source in sources for part in ast.walk(source)}
        for node in (node for node in reads if node not in spared):
            node.attr += f"_{path.stem}_{node.lineno}_{node.end_col_offset}"
            planted.add(node.attr)
        (tmp_path / path.name).write_text(ast.unparse(tree))
        arguments += ["--shadow-file", str(path.relative_to(PACKAGE.parent)), str(tmp_path / path.name)]
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}/cache", *arguments, "verl_opd/training"]
    report = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True).stdout
    print(len(planted), "misspellings")
    assert len(planted) > 200 and {name for name in planted if f'{name}"' not in report} == set()
