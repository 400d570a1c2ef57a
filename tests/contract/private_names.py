"""Finds the private names of verl that a checkout uses. To list them: python private_names.py VERL_OPD VERL"""

import ast
import re
import sys
from collections import defaultdict
from pathlib import Path

PRIVATE = re.compile(r"_[A-Za-z]\w*(?<!_)")
_DEFINITION = re.compile(r"(?:def|class) (_\w+)|(?:^|^    |self\.|cls\.)(_\w+)\s*(?::[^=]+)?=(?!=)")


def used_in(package, verl):
    """Each name with the files that use it: by import, in a string, on another object, or in a subclass or mixin."""
    adapter = package / "integration"  # no other code gets hold of verl's objects
    files = {
        path: path.read_text() for path in adapter.rglob("*.py") if path.relative_to(adapter).parts[0] != "contract"
    }
    owners, bases = _definitions(verl)
    ours = _definitions(package)[1]
    named = set(re.findall(r"\w+", " ".join(files.values()))) & bases.keys()
    related = _ancestors(named, bases) | {each for each in bases if _ancestors({each}, bases) & named}
    inherited = {name for name, classes in owners.items() if classes & related}
    found = defaultdict(set)
    for path, text in files.items():
        module = ast.parse(text)
        members = {name for each in ast.walk(module) if _may_extend_verl(each, ours) for name in _members(each)}
        for name in filter(PRIVATE.fullmatch, (set(_from_elsewhere(module)) & owners.keys()) | (members & inherited)):
            found[name].add(path.relative_to(adapter).as_posix())
    return dict(found)


def _definitions(root):
    """The classes that define each private name (None for a module), and each class's bases."""
    owners, bases = defaultdict(set), defaultdict(set)
    for path in root.rglob("*.py"):
        owner = None
        for line in path.read_text().splitlines():
            if match := re.match(r"class (\w+)([^#]*)", line):
                owner = match[1]
                bases[owner] |= set(re.findall(r"\w+", match[2]))
            elif line[:1].isidentifier():
                owner = None
            if "_" in line and ("def " in line or "class " in line or "=" in line):
                is_local = owner is None and line.startswith("    _")
                for match in () if is_local else _DEFINITION.finditer(line):
                    owners[match[1] or match[2]].add(owner)
    return owners, bases


def _ancestors(classes, bases):
    wider = classes | {base for each in classes for base in bases.get(each, ())}
    return classes if wider == classes else _ancestors(wider, bases)


def _may_extend_verl(node, ours):
    """It has a base that is not ours, or is a mixin that calls on one."""
    if not isinstance(node, ast.ClassDef):
        return False
    bases = {ast.unparse(base).partition("[")[0] for base in node.bases}
    is_mixin = not bases and "super()" in ast.unparse(node)
    return is_mixin or bool(_ancestors(bases, ours) - ours.keys() - {"ABC", "Generic", "Protocol"})


def _members(node):
    for statement in node.body:
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        yield from (getattr(each, "name", None) or getattr(each, "id", "") for each in targets)
    yield from (each.attr for each in ast.walk(node) if _is_on_self(each))


def _from_elsewhere(module):
    pieces = {each for node in ast.walk(module) if isinstance(node, ast.JoinedStr) for each in node.values}
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "verl":
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            yield from re.split(r"[.:]", node.value)[node in pieces :]  # f"{kind}_data" names nothing
        elif isinstance(node, ast.Attribute) and not _is_on_self(node):
            yield node.attr


def _is_on_self(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("self", "cls")


if __name__ == "__main__":
    uses = used_in(*map(Path, sys.argv[1:]))
    for name in sorted(uses):
        print(name, *sorted(uses[name]))
    print(len(uses), "in all")
