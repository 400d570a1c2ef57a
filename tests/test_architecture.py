"""Imports run one way, towards `core`, and only `integration` touches the frameworks."""

import ast
import graphlib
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
    {"chat"},
    {"teachers", "environments", "runs", "rewards"},
    {"config", "report", "demo", "generation"},
    {"selftest"},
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
    assert part not in ("core", "objectives") or outside <= {"torch", "triton"}
    assert "triton" not in outside or module == "verl_opd.core.heads.triton_kernels"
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
        return isinstance(node, ast.arg) and node.arg == "config" and ast.unparse(node.annotation) == "Any"

    called_by_verl = (
        "registries.estimators",
        "registries.loss_modes",
        "transformers_rollout.replica",
        "transformers_rollout.server",
    )
    assert modules_with(is_untyped_config) == {f"integration.{name}" for name in called_by_verl}
