"""Imports run one way, towards `core`, and only `integration` touches the frameworks."""

import ast
import graphlib
import sys

import pytest

from verl_opd.paths import PACKAGE

FRAMEWORKS = {"verl", "ray", "transfer_queue", "hydra", "tensordict", "megatron"}
# A part may import those of earlier lines.
LAYERS = [
    {"core", "errors", "paths", "user_functions", "whole_file"},
    {"objectives"},
    {"teachers", "environments", "runs", "data", "rewards"},
    {"config", "report", "demo"},
    {"integration"},
    {"cli"},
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
    assert part not in ("core", "objectives") or outside <= {"torch"}
    assert all(name[1] == part or height(name[1]) < height(part) for name in names if name[0] == "verl_opd")


def test_there_is_no_import_cycle():
    graph = {module: set(imports_of(module)) & MODULES.keys() for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()
