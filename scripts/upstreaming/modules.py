"""One of our modules as a fork has it: the definitions that can be taken from it, and what each uses."""

from __future__ import annotations

import ast
import inspect
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator
from importlib.util import resolve_name
from pathlib import Path

import tensorrt_llm_ext
from tensorrt_llm_ext.seams.hooks import Hook, Wrapping
from tensorrt_llm_ext.seams.source import Function, SourceTree, bound_by

from .draft import first_line

#: Modules are named relative to the package, as in "seams.schedule".
OURS = SourceTree(Path(tensorrt_llm_ext.__file__).parent)
#: The fork's stand-in for the installer. It is `dispatch.py`, beside this file.
DISPATCH = "seams.dispatch"
#: A module, and a name in it. The name is None for the module itself.
Reference = tuple[str, str | None]


def live(module: str) -> dict[str, object]:
    """The names of a seam. Working out the patches' needs has imported each that has a hook or a shape."""
    loaded = sys.modules.get(f"tensorrt_llm_ext.{module}") if module.startswith("seams.") else None
    return vars(loaded) if loaded else {}


def wrapper_of(wrapping: Wrapping) -> tuple[str, str]:
    """Its module, and its name in a fork."""
    return wrapping.wrapper.__module__.partition(".")[2], f"around_{wrapping.wrapper.__name__.lstrip('_')}"


class Module:
    def __init__(self, name: str, tree: SourceTree) -> None:
        path = Path(__file__).with_name("dispatch.py") if name == DISPATCH else OURS.file(name)
        self.name, self.is_package = name, path.stem == "__init__"
        self._package = name if self.is_package else name.rpartition(".")[0]
        self.is_core = name.partition(".")[0] not in ("seams", "patches")
        text = path.read_text("utf-8")
        text = text if self.is_core or name == DISPATCH else self._without_the_overlay(text, tree)
        self._lines, self._body = text.splitlines(keepends=True), ast.parse(text).body
        #: By each name that they bind. One that binds none, such as the docstring, is under None.
        self.statements: dict[str | None, list[ast.stmt]] = {None: []}
        self._for_types: set[str] = set()
        for outer in self._body:
            for statement in outer.body if _is_for_types(outer) else [outer]:
                names = _bound(statement)
                self._for_types.update(names if statement is not outer else ())
                for bound in names or [None]:
                    self.statements.setdefault(bound, []).append(statement)
        self._imports = dict(self._imported(self._body))
        self.exports = [each.value for node in self.statements.get("__all__", ()) for each in node.value.elts]

    def handlers(self) -> list[str | None]:
        return [name for name in self.statements if (self.name, "handles") in self.uses(name)]

    def reads_ext(self, name: str | None) -> bool:
        nodes = () if self.is_core else self.statements.get(name, ())
        return any(re.search(r'[."]ext\b', self._text_of(node)) for node in nodes)

    def uses(self, name: str | None) -> Iterator[Reference]:
        """An import for annotations alone brings nothing but a seam's Protocol."""
        for statement in self.statements.get(name, ()):
            if isinstance(statement, ast.ImportFrom):
                origin = self._imports.get(name)
                if origin and (name not in self._for_types or origin[0].startswith("seams.")):
                    yield origin
                continue
            inner = dict(self._imported(ast.walk(statement)))
            yield from inner.values()
            for used, attribute in _mentions(statement, self._for_types):
                if used in self.statements and used not in inner:
                    yield self.name, used
                origin = inner.get(used) or self._imports.get(used)
                if attribute and origin and origin[1] is None and used not in self._for_types:
                    yield origin[0], attribute

    def text(self, kept: Collection[str | None], is_staged: Callable[[str], bool]) -> str:
        """The module with those names alone, each with the comments and blank lines above it."""

        def render(statements: list[ast.stmt], start: int) -> Iterator[str]:
            for node in statements:
                above = "".join(self._lines[start : first_line(node) - 1])
                own, names = self._text_of(node), _bound(node)
                start = node.end_lineno
                if _is_for_types(node):
                    own = "".join(render(node.body, node.lineno)).lstrip("\n")
                    own = own and f"if TYPE_CHECKING:\n{own}"
                elif names == ["__all__"]:
                    own = f"__all__ = {json.dumps([name for name in self.exports if name in kept])}\n"
                elif isinstance(node, (ast.Import, ast.ImportFrom)) and names:
                    own = self._import_text(node, kept, is_staged)
                elif names and not any(name in kept for name in names):
                    own = ""
                gap = "\n\n" if isinstance(node, (*Function, ast.ClassDef)) and not node.col_offset else ""
                yield above + own + gap if own else above if above == "\n" else ""

        text = re.sub(r"\n{4,}", "\n\n\n", "".join(render(self._body, 0)))
        text = re.sub(r"\n\n\n(?=from |import |if TYPE_CHECKING)", "\n\n", text)
        return text.strip("\n") + "\n"

    def _text_of(self, node: ast.stmt) -> str:
        return "".join(self._lines[first_line(node) - 1 : node.end_lineno])

    def _import_text(self, node: ast.stmt, kept: Collection[str | None], is_staged: Callable) -> str:
        aliases = [alias for alias, name in zip(node.names, _bound(node), strict=True) if name in kept]
        names, margin = [alias.asname or alias.name for alias in aliases], " " * node.col_offset
        if any(name in self._imports and not is_staged(self._imports[name][0]) for name in names):
            return "".join(f"{margin}from typing import Any as {name}\n" for name in names)
        if len(aliases) == len(node.names) or not aliases:
            return self._text_of(node) if aliases else ""
        return f"{margin}{ast.unparse(type(node)(**{**dict(ast.iter_fields(node)), 'names': aliases}))}\n"

    def _imported(self, nodes: Collection[ast.AST]) -> Iterator[tuple[str, Reference]]:
        for outer in nodes:
            for node in outer.body if _is_for_types(outer) else [outer]:
                if isinstance(node, ast.ImportFrom) and node.level:
                    relative = "." * node.level + (node.module or "")
                    base = resolve_name(relative, f"_.{self._package}".rstrip(".")).partition(".")[2]
                    for alias, name in zip(node.names, bound_by(node), strict=True):
                        inner = f"{base}.{alias.name}".lstrip(".")
                        yield name, (inner, None) if OURS.file(inner) else (base, alias.name)

    def _without_the_overlay(self, text: str, tree: SourceTree) -> str:
        """Hooks lose their sites, wrappers become decorators, and a function keeps the shape that fits."""
        lines, values, body = text.splitlines(keepends=True), live(self.name), ast.parse(text).body
        for node in reversed(body):
            name = next(iter(bound_by(node)), "")
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(hook := values.get(name), Hook):
                head = "".join(lines[node.lineno - 1 : node.value.lineno - 1])
                head += lines[node.value.lineno - 1][: node.value.col_offset]
                head = re.sub(r"= \(\s*$", "= ", head)
                order = ", ".join(f'"{patch}"' for patch in hook.order)
                lines[node.lineno - 1 : node.end_lineno] = [f"{head}Hook({order})\n"]
            elif (self.name, name) == ("seams.hooks", "Hook"):
                del lines[first_line(node) - 1 : node.end_lineno]
            elif isinstance(node, Function) and values:
                self._plain_function(node, lines, tree)
        if imports := [node for node in body if isinstance(node, (ast.Import, ast.ImportFrom))]:
            dots = "." if self._package == "seams" else "." * (self._package.count(".") + 2) + "seams."
            names = "Hook" if self.name == "seams.hooks" else "around_function, around_method, handles"
            first = next((node.lineno - 1 for node in imports if getattr(node, "level", 0)), None)
            lines.insert(first or imports[-1].end_lineno, f"from {dots}dispatch import {names}\n")
        return "".join(lines).replace("PATCH.on(", f'handles("{[*self.name.split("."), ""][1]}", ')

    def _plain_function(self, node: ast.FunctionDef, lines: list[str], tree: SourceTree) -> None:
        calls = {each: ast.unparse(each.func) for each in node.decorator_list if isinstance(each, ast.Call)}
        ours = [each for each, name in calls.items() if re.fullmatch(r"wraps|shape|\w+\.otherwise", name)]
        if not ours:
            return
        if calls[ours[0]] == "wraps":
            seams = (live(module.partition(".")[2]) for module in list(sys.modules))
            hooks = (value for names in seams for value in names.values() if isinstance(value, Hook))
            wrapper = live(self.name)[node.name]
            wrapping = next(each for hook in hooks for each in hook.wrappings if each.wrapper is wrapper)
            decorators = map(ast.unparse, getattr(tree.find(wrapping.site.target), "decorator_list", ()))
            is_method = len(wrapping.site.path) > 1 and "staticmethod" not in decorators
            name = wrapper_of(wrapping)[1]
            decorator = ["@around_method\n" if is_method else "@around_function\n"]
        else:
            name, decorator = node.name if calls[ours[0]] == "shape" else calls[ours[0]].partition(".")[0], []
            fitting = inspect.unwrap(live(self.name)[name].fitting(tree)[1])
            if fitting.__code__.co_firstlineno != first_line(node):
                del lines[first_line(node) - 1 : node.end_lineno]
                return
        lines[node.lineno - 1] = lines[node.lineno - 1].replace(f"def {node.name}(", f"def {name}(")
        lines[ours[0].lineno - 1 : ours[-1].end_lineno] = decorator


def _is_for_types(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING" and not node.orelse


def _bound(node: ast.stmt) -> list[str]:
    if isinstance(node, (ast.If, ast.Try)):
        return [name for inner in (*node.body, *node.orelse) for name in _bound(inner)]
    is_future = getattr(node, "module", "") == "__future__"
    return [] if is_future else [name.partition(".")[0] for name in bound_by(node)]


def _mentions(node: ast.AST, for_types: set[str]) -> Iterator[tuple[str, str | None]]:
    """The names under `node`, each with the attribute that is read from it, but for functions' parameters."""
    if isinstance(owner := node.value if isinstance(node, ast.Attribute) else node, ast.Name):
        yield owner.id, getattr(node, "attr", None)
        yield from [("TYPE_CHECKING", None)] * (owner.id in for_types)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
        for word in for_types.intersection(re.findall(r"\w+", node.value)):  # a quoted type
            yield from ((word, None), ("TYPE_CHECKING", None))
    is_function = isinstance(node, Function)
    own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)} if is_function else ()
    for child in ast.iter_child_nodes(node):
        hidden = own if isinstance(child, ast.stmt) else ()
        yield from (found for found in _mentions(child, for_types) if found[0] not in hidden)
