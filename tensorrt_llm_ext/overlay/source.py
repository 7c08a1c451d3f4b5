"""Reads upstream's source without importing it.

Probing the text rather than the live objects sees through decorators, sees the attributes that a method
uses, and gives the same answer for an installed package and for a checkout.
"""

from __future__ import annotations

import ast
from pathlib import Path

from .patch import Seam

_Function = (ast.FunctionDef, ast.AsyncFunctionDef)


class SourceTree:
    def __init__(self, package: Path) -> None:
        """`package` is the `tensorrt_llm/` folder."""
        self.package = package
        self._modules: dict[str, ast.Module | None] = {}

    def file(self, module: str) -> Path | None:
        base = self.package.joinpath(*module.split("."))
        return next(
            (path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None
        )

    def find(self, target: str) -> ast.AST | None:
        """The statement that defines or imports "module:Class.member"."""
        seam = Seam(target)
        node: ast.AST | None = self._parse(seam.module)
        for name in seam.path:
            body = getattr(node, "body", [])
            node = next((statement for statement in reversed(body) if name in _bound(statement)), None)
        return node

    def has(self, seam: Seam) -> bool:
        return self.mismatch(seam) is None

    def mismatch(self, seam: Seam) -> str | None:
        """How the tree differs from what `seam` expects, or None."""
        node = self.find(seam.target)
        if node is None:
            return f"{seam.target} is missing"
        if _parameters(node)[: len(seam.takes)] != seam.takes:
            return f"{seam.target} does not take ({', '.join(seam.takes)})"
        if seam.mentions and (missing := set(seam.mentions) - _names(node)):
            return f"{seam.target} does not use {', '.join(sorted(missing))}"
        return None

    def _parse(self, module: str) -> ast.Module | None:
        if module not in self._modules:
            path = self.file(module)
            self._modules[module] = ast.parse(path.read_bytes(), str(path)) if path else None
        return self._modules[module]


def _bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, (*_Function, ast.ClassDef)):
        return [statement.name]
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name for alias in statement.names]
    if isinstance(statement, (ast.Assign, ast.AnnAssign)):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


def _parameters(node: ast.AST) -> tuple[str, ...]:
    if not isinstance(node, _Function):
        return ()
    arguments = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
    return tuple(argument.arg for argument in arguments if argument.arg not in ("self", "cls"))


def _names(node: ast.AST) -> set[str]:
    names = set()
    for child in ast.walk(node):
        for field in ("id", "attr", "arg", "name", "value"):
            if isinstance(name := getattr(child, field, None), str):
                names.add(name)
    return names
