"""Compares a source tree with the one that the patches have run on.

A function can keep its name, its parameters and every field that it uses, and still mean something else.
So `tested.json` holds a hash of each function that a patch's tokens depend on. `scripts/record_upstream.py`
writes it.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from ..seams.source import STEP_MODULES, STEP_NAMES, Function, Site, SourceTree, homes, names_in

RECORD_FILE = Path(__file__).with_name("tested.json")
_NO_BEHAVIOUR = ("annotation", "returns", "type_comment", "kind", "ctx")


class Record(TypedDict):
    version: str
    #: Members of our Protocols that its Python never names, such as those of its native classes.
    unseen: list[str]
    #: A hash by module.
    files: dict[str, str | None]
    #: The hashes that each function has had, with and without our staged fixes.
    functions: dict[str, list[str]]
    step: list[str]


@functools.cache
def record() -> Record:
    return json.loads(RECORD_FILE.read_bytes())


class Comparison:
    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree
        self._same_file = functools.cache(self._is_same_file)

    def missing_attributes(self, used: set[str]) -> list[str]:
        return sorted(used.difference(record()["unseen"], self._tree.words))

    def changed_functions(self, sites: list[Site]) -> list[str]:
        """Those at the sites, or in a step, that do something else than the ones that we have run with."""
        recorded = record()["functions"]
        own = [site.target for site in sites if site.target in recorded and self._differs(site.target)]
        return list(dict.fromkeys([*own, *self._changed_in_step]))

    @functools.cached_property
    def _changed_in_step(self) -> list[str]:
        modules = [module for module in STEP_MODULES if not self._same_file(module)]
        then = [target for target in record()["step"] if Site(target).module in modules]
        now = [target for module in modules for target in step_functions(self._tree, module)]
        return [target for target in dict.fromkeys(then + now) if self._differs(target)]

    def _differs(self, target: str) -> bool:
        if self._same_file(Site(target).module):
            return False
        return fingerprint(self._tree.find(target)) not in record()["functions"].get(target, ())

    def _is_same_file(self, module: str) -> bool:
        return file_hash(self._tree, module) == record()["files"].get(module, "")


def step_functions(tree: SourceTree, module: str) -> Iterator[str]:
    for home in homes(module):
        for statement in getattr(tree.parse(home), "body", []):
            is_class = isinstance(statement, ast.ClassDef)
            for member in statement.body if is_class else [statement]:
                if isinstance(member, Function) and not STEP_NAMES.isdisjoint(names_in(member)):
                    yield (
                        f"{module}:{statement.name}.{member.name}" if is_class else f"{module}:{member.name}"
                    )


def file_hash(tree: SourceTree, module: str) -> str | None:
    path = tree.file(module)
    return short_hash(tree.read(path)) if path else None


def fingerprint(node: ast.AST | None) -> str:
    """Blind to layout, comments, docstrings and annotations, and the same under every version of Python."""
    return short_hash(" ".join(_tokens(node)).encode())


def _tokens(node: object) -> Iterator[str]:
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
