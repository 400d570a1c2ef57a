"""Looks for a piece of code by its structure, so that its formatting does not matter.

In a pattern, `_` stands for any expression, and `...` for any body. A call may have more arguments than its pattern,
a dictionary more entries, and an import more names.
"""

import ast
import re
from collections.abc import Iterator, Sequence

from verl_opd.integration.contract.source import Definition, nodes_around

_UNIMPORTANT = ("ctx", "kind", "type_comment", "orelse")


def occurrences(pattern: str, scope: Definition) -> Iterator[ast.AST]:
    (statement,) = ast.parse(pattern).body
    wanted = statement.value if isinstance(statement, ast.Expr) else statement
    word = max(re.findall(r"\w+", pattern), key=len)
    return (node for node in nodes_around(scope, word) if _matches(wanted, node))


def _matches(pattern: object, node: object) -> bool:
    if isinstance(pattern, ast.Name) and pattern.id == "_":
        return True
    if isinstance(pattern, ast.Assign) and isinstance(node, ast.AnnAssign):
        return _matches([*pattern.targets, pattern.value], [node.target, node.value])
    if isinstance(pattern, list) and isinstance(node, list):
        return _is_any_body(pattern) or (len(pattern) == len(node) and all(map(_matches, pattern, node)))
    if isinstance(pattern, ast.Call) and isinstance(node, ast.Call):
        leading = [node.func, *node.args[: len(pattern.args)]]
        return _matches([pattern.func, *pattern.args], leading) and _are_among(pattern.keywords, node.keywords)
    if isinstance(pattern, ast.Dict) and isinstance(node, ast.Dict):
        return _are_among(_entries(pattern), _entries(node))
    if isinstance(pattern, ast.ImportFrom) and isinstance(node, ast.ImportFrom):
        # Only an import inside a function is a habit: it sees what we have put in the other module by then.
        return node.col_offset > 0 and pattern.module == node.module and _are_among(pattern.names, node.names)
    if isinstance(pattern, ast.AST) and type(pattern) is type(node):
        fields = (name for name in pattern._fields if name not in _UNIMPORTANT)
        return all(_matches(getattr(pattern, name), getattr(node, name)) for name in fields)
    return type(pattern) is type(node) and pattern == node


def _is_any_body(pattern: list[object]) -> bool:
    return len(pattern) == 1 and isinstance(pattern[0], ast.Expr) and ast.unparse(pattern[0]) == "..."


def _are_among(patterns: Sequence[object], nodes: Sequence[object]) -> bool:
    return all(any(_matches(pattern, node) for node in nodes) for pattern in patterns)


def _entries(node: ast.Dict) -> list[list[ast.expr | None]]:
    return [[key, value] for key, value in zip(node.keys, node.values, strict=True)]
