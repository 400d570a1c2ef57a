"""Imports run one way, towards `core`, and only `integration` touches the frameworks."""

import ast
import sys

import pytest

from verl_opd.paths import PACKAGE

FRAMEWORKS = {"verl", "ray", "transfer_queue", "hydra", "tensordict", "megatron"}
# A layer may import those before it. Modules that are not named here are the shared ones, between these two groups.
LOWER, UPPER = ["core", "settings"], ["guards", "integration", "cli"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def height(layer):
    return LOWER.index(layer) if layer in LOWER else 3 + UPPER.index(layer) if layer in UPPER else 2


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports(path):
    layer, names = path.relative_to(PACKAGE).parts[0], [name.split(".") for name in imports_of(path)]
    outside = {name[0] for name in names} - set(sys.stdlib_module_names) - {"verl_opd"}
    assert layer == "integration" or not outside & FRAMEWORKS
    assert layer != "core" or outside <= {"torch"}
    assert all(height(name[1]) <= height(layer) for name in names if name[0] == "verl_opd")
