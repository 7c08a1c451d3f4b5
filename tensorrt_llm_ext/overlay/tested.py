"""Compares a source tree with the one that the patches have run on.

A function can keep its name, its parameters and every field that it uses, and still mean something else.
So `versions/tested.json` holds a hash of each function that a patch's tokens depend on, beside the names that
each patch's modules take from upstream and the lines of each seam. `scripts/record_upstream.py` writes it.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.resources
import json
from collections.abc import Iterator
from typing import Any

from .. import versions
from ..versions import layouts
from .patch import Patch, Seam
from .source import Function, SourceTree, names_in

_NO_BEHAVIOUR = ("annotation", "returns", "type_comment", "kind", "ctx")


@functools.cache
def record() -> dict[str, Any]:
    return json.loads(importlib.resources.files(versions).joinpath("tested.json").read_bytes())


class Comparison:
    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree
        self._same_file = functools.cache(self._is_same_file)

    def missing_names(self, patch: Patch) -> list[str]:
        """What the patch's modules import from upstream, or read on its objects, that the tree lacks."""
        used = record()["patches"].get(patch.name, {})
        imports = [Seam(target) for target in used.get("imports", ())]
        missing = [self._tree.mismatch(seam) for seam in imports if not self._same_file(seam.module)]
        if names := [name for name in used.get("names", ()) if name not in self._tree.words]:
            missing.append(f"nothing is named {', '.join(names)}")
        return list(filter(None, missing))

    def changed_functions(self, patch: Patch) -> list[str]:
        """The functions behind the patch that do something else than those that it has run with."""
        if patch.name not in record()["patches"]:
            return []
        recorded = record()["functions"]
        own = [seam.target for seam in patch.seams if seam.target in recorded and self._differs(seam.target)]
        return list(dict.fromkeys([*own, *self._changed_in_step]))

    @functools.cached_property
    def _changed_in_step(self) -> list[str]:
        modules = [module for module in layouts.STEP_MODULES if not self._same_file(module)]
        then = [target for target in record()["step"] if Seam(target).module in modules]
        now = [target for module in modules for target in step_functions(self._tree, module)]
        return [target for target in dict.fromkeys(then + now) if self._differs(target)]

    def _differs(self, target: str) -> bool:
        if self._same_file(Seam(target).module):
            return False
        return fingerprint(self._tree.find(target)) not in record()["functions"].get(target, ())

    def _is_same_file(self, module: str) -> bool:
        return file_hash(self._tree, module) == record()["files"].get(module, "")


def step_functions(tree: SourceTree, module: str) -> Iterator[str]:
    for home in layouts.homes(module):
        for statement in getattr(tree.parse(home), "body", []):
            is_class = isinstance(statement, ast.ClassDef)
            for member in statement.body if is_class else [statement]:
                if isinstance(member, Function) and not layouts.STEP_NAMES.isdisjoint(names_in(member)):
                    yield (
                        f"{module}:{statement.name}.{member.name}" if is_class else f"{module}:{member.name}"
                    )


def file_hash(tree: SourceTree, module: str) -> str | None:
    path = tree.file(module)
    return short_hash(tree.read(path)) if path else None


def fingerprint(node: ast.AST | None) -> str:
    """Blind to layout, comments, docstrings and annotations, and the same under every version of Python."""
    return short_hash(" ".join(_tokens(node)).encode())


def _tokens(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for child in node:
            if not (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)):
                yield from _tokens(child)
    elif isinstance(node, ast.JoinedStr):  # how its text is split depends on the version of Python
        yield from _tokens([part.value for part in node.values if isinstance(part, ast.FormattedValue)])
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for field, value in sorted(ast.iter_fields(node)):
            if field not in _NO_BEHAVIOUR and value is not None and value != []:
                yield f"{field}("
                yield from _tokens(value)
                yield ")"
    else:
        yield ascii(node)


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
