"""Finds names in a tree of verl by reading it. An import would take seconds, and need Megatron, vLLM and SGLang."""

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Module:
    def __init__(self, name: str, path: Path, text: str) -> None:
        self.name, self.path, self.text = name, path, text
        self.node = ast.parse(self.text)

    @functools.cached_property
    def bindings(self) -> dict[str, ast.AST]:
        return _bindings(self.node.body)

    def origin_of(self, statement: ast.ImportFrom) -> str:
        package = self.name.split(".") if self.path.stem == "__init__" else self.name.split(".")[:-1]
        start = package[: len(package) + 1 - statement.level] if statement.level else []
        return ".".join([*start, *filter(None, [statement.module])])


@dataclass(frozen=True)
class Definition:
    module: Module
    node: ast.AST


class Tree:
    """`root` is the folder `verl`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._modules: dict[str, Module | None] = {}
        self._defaults: dict[str, object] = {}

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            self._modules[name] = self._read_module(name)
        return self._modules[name]

    def defaults(self, file: str) -> object:
        if file not in self._defaults:
            self._defaults[file] = self._read_defaults(file)
        return self._defaults[file]

    def path_of(self, module: str) -> Path | None:
        path = self.root.joinpath(*module.split(".")[1:])
        return next((each for each in (path / "__init__.py", path.with_suffix(".py")) if each.is_file()), None)

    def _read_module(self, name: str) -> Module | None:
        try:
            return Module(name, path, path.read_text(encoding="utf-8")) if (path := self.path_of(name)) else None
        except (OSError, SyntaxError, ValueError):
            return None

    def _read_defaults(self, file: str) -> object:
        try:
            return yaml.load((self.root / "trainer" / "config" / file).read_bytes(), _YAML_LOADER)
        except (OSError, yaml.YAMLError):
            return None

    def find(self, module: str, name: str) -> Definition | None:
        """Follows imports, and for `Class.member` the class's bases."""
        owner, _, member = name.partition(".")
        found = self._global(module, owner, frozenset())
        return self._member(found, member) if found and member else found

    def _global(self, module_name: str, name: str, visited: frozenset[str]) -> Definition | None:
        if module_name in visited or not (module := self.module(module_name)):
            return None
        node, visited = module.bindings.get(name), visited | {module_name}
        if isinstance(node, ast.ImportFrom) and (origin := module.origin_of(node)).partition(".")[0] == "verl":
            there = next(alias.name for alias in node.names if (alias.asname or alias.name) == name)
            is_submodule = self.path_of(f"{origin}.{there}")
            return Definition(module, node) if is_submodule else self._global(origin, there, visited)
        if node:
            return Definition(module, node)
        stars = (each for each in module.node.body if isinstance(each, ast.ImportFrom) and each.names[0].name == "*")
        return next(filter(None, (self._global(module.origin_of(each), name, visited) for each in stars)), None)

    def _member(self, owner: Definition, name: str) -> Definition | None:
        if not isinstance(owner.node, ast.ClassDef):
            return None
        if node := _bindings(owner.node.body).get(name) or _set_on_self(owner, name):
            return Definition(owner.module, node)
        bases = (self.find(owner.module.name, base.id) for base in owner.node.bases if isinstance(base, ast.Name))
        return next(filter(None, (self._member(base, name) for base in bases if base and base != owner)), None)


def _bindings(statements: Iterable[ast.AST]) -> dict[str, ast.AST]:
    """The first statement that gives each name, also under `if`, `try` and `with`."""
    found: dict[str, ast.AST] = {}
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names = [statement.name]
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            names = [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]
        else:
            inner = (each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.stmt | ast.excepthandler))
            found = _bindings(inner) | found
            continue
        for name in names:
            found.setdefault(name, statement)
    return found


def _set_on_self(owner: Definition, name: str) -> ast.AST | None:
    for node in nodes_around(owner, f"self.{name}"):
        if isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Store):
            return node
    return None


def nodes_around(scope: Definition, word: str) -> Iterator[ast.AST]:
    """Those whose lines have the word. Visiting all would cost as much again as the parsing."""
    lines = [number for number, line in enumerate(scope.module.text.split("\n"), 1) if word in line]
    waiting = [scope.node]
    while waiting:
        for node in ast.iter_child_nodes(waiting.pop()):
            start = next(iter(getattr(node, "decorator_list", ())), node)
            first, last = getattr(start, "lineno", None), getattr(node, "end_lineno", None)
            if first is None or last is None or any(first <= line <= last for line in lines):
                waiting.append(node)
                yield node
