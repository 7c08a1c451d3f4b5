"""Reads upstream's source without importing it.

Probing the text rather than the live objects sees through decorators, sees the attributes that a method
uses, and gives the same answer for an installed package and for a checkout.
"""

from __future__ import annotations

import ast
import functools
import re
from pathlib import Path

from ..versions import layouts
from .patch import Seam

Function = (ast.FunctionDef, ast.AsyncFunctionDef)


class SourceTree:
    def __init__(self, package: Path) -> None:
        """`package` is the `tensorrt_llm/` folder."""
        self.package = package
        self._modules: dict[str, ast.Module | None] = {}

    def file(self, module: str) -> Path | None:
        base = self.package.joinpath(*module.split("."))
        return next(
            (path for path in (base / "__init__.py", base.with_suffix(".py")) if self.holds(path)), None
        )

    def holds(self, path: Path) -> bool:
        return path.is_file()

    def read(self, path: Path) -> bytes:
        return path.read_bytes()

    def parse(self, module: str) -> ast.Module | None:
        """None if there is no such module. Raises `SyntaxError`."""
        if module not in self._modules:
            path = self.file(module)
            self._modules[module] = ast.parse(self.read(path), str(path)) if path else None
        return self._modules[module]

    def home(self, seam: Seam) -> str:
        """The module in which this tree has the seam."""
        for module in layouts.homes(seam.module):
            if isinstance(
                self._find_in(module, seam.path), (*Function, ast.ClassDef, ast.Assign, ast.AnnAssign)
            ):
                return module
        inner = layouts.homes(seam.module)[-1]
        return inner if self._find_in(inner, seam.path) else seam.module

    def find(self, target: str) -> ast.AST | None:
        """The statement that defines or imports "module:Class.member"."""
        seam = Seam(target)
        return self._find_in(self.home(seam), seam.path)

    def has(self, seam: Seam) -> bool:
        return self.mismatch(seam) is None

    def mismatch(self, seam: Seam) -> str | None:
        """How the tree differs from what `seam` expects, or None."""
        node = self.find(seam.target)
        if node is None:
            return None if self._has_equivalent(seam, None) else f"{seam.target} is missing"
        if parameters(node)[: len(seam.takes)] != seam.takes:
            return f"{seam.target} does not take ({', '.join(seam.takes)})"
        unused = set(seam.mentions) - names_in(node) if seam.mentions else set()
        if missing := sorted(name for name in unused if not self._has_equivalent(seam, name)):
            return f"{seam.target} does not use {', '.join(missing)}"
        return None

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """Every identifier in the parts of upstream whose objects our modules handle."""
        paths = (path for pattern in layouts.NAME_SOURCES for path in self.package.glob(pattern))
        words = set(re.findall(rb"\w+", b"\n".join(map(self.read, paths))))
        return frozenset(word.decode() for word in words)

    def _find_in(self, module: str, path: list[str]) -> ast.AST | None:
        top: ast.AST | None = self.parse(module)
        return functools.reduce(_member, path, top)

    def _has_equivalent(self, seam: Seam, name: str | None) -> bool:
        equivalent = layouts.EQUIVALENTS.get((seam.target, name))
        return equivalent is not None and self.has(equivalent)


def bound_by(statement: ast.AST) -> list[str]:
    if isinstance(statement, (*Function, ast.ClassDef)):
        return [statement.name]
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name for alias in statement.names]
    if isinstance(statement, (ast.Assign, ast.AnnAssign)):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


def parameters(node: ast.AST) -> tuple[str, ...]:
    if not isinstance(node, Function):
        return ()
    arguments = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
    return tuple(argument.arg for argument in arguments if argument.arg not in ("self", "cls"))


def names_in(node: ast.AST) -> set[str]:
    """The variables, attributes, keywords and strings under `node`."""
    names = set()
    for child in ast.walk(node):
        for field in ("id", "attr", "arg", "name", "value"):
            if isinstance(name := getattr(child, field, None), str):
                names.add(name)
    return names


def _member(owner: ast.AST | None, name: str) -> ast.AST | None:
    body = getattr(owner, "body", [])
    return next((statement for statement in reversed(body) if name in bound_by(statement)), None)
