"""A checkout with edits that exist only in memory, so that a failure leaves nothing behind."""

from __future__ import annotations

import ast
import functools
import re
import sys
import textwrap
from itertools import takewhile
from pathlib import Path

from tensorrt_llm_ext.seams.source import STAGED_PACKAGE, Function, Site, SourceTree, bound_by

#: Drafts share most of their files, and pass through the same states.
_parsed = functools.lru_cache(maxsize=256)(ast.parse)


class StagingError(Exception):
    """Its message is for the user."""


class Draft(SourceTree):
    def __init__(self, package: Path) -> None:
        super().__init__(package)
        self.written: dict[Path, bytes] = {}

    def holds(self, path: Path) -> bool:
        return path in self.written or path.is_file()

    def read(self, path: Path) -> bytes:
        return self.written[path] if path in self.written else path.read_bytes()

    def parse(self, module: str) -> ast.Module | None:
        if module not in self._modules:
            self._modules[module] = (path := self.file(module)) and _parsed(self.read(path), str(path))
        return self._modules[module]

    def copy(self) -> Draft:
        other = Draft(self.package)
        other.written = dict(self.written)
        return other

    def write(self, path: Path, text: str) -> None:
        self.written[path] = text.encode()
        self._modules.clear()

    def definition(self, target: str) -> tuple[str, ast.stmt]:
        """The module and the statement that define or import `target`."""
        if not isinstance(node := self.find(target), ast.stmt):
            raise StagingError(f"missing anchor: {target}")
        return self.home(Site(target)), node

    def lines(self, module: str) -> list[str]:
        # Bytes break only where Python's parser does; text would break at a form feed too.
        return [line.decode() for line in self.read(self.file(module)).splitlines(keepends=True)]

    def splice(self, module: str, start: int, stop: int, text: str) -> None:
        """Puts `text` in place of the lines from index `start` up to `stop`, with the file's line endings."""
        lines = self.lines(module)
        if lines and not lines[-1].endswith("\n"):
            lines[-1] += "\n"
        lines[start:stop] = [text.replace("\n", "\r\n") if lines and lines[0].endswith("\r\n") else text]
        self.write(self.file(module), "".join(lines))

    def imports(self, module: str) -> list[ast.stmt]:
        """Those above its first definition."""
        head = takewhile(
            lambda node: not isinstance(node, (*Function, ast.ClassDef)), self.parse(module).body
        )
        return [node for node in head if isinstance(node, (ast.Import, ast.ImportFrom))]

    def add_import(self, module: str, statement: str) -> None:
        """Adds a top-level import of one name where isort would, unless the module has it."""
        (new,), imports, lines = ast.parse(statement).body, self.imports(module), self.lines(module)
        if taken := [node for node in self.parse(module).body if bound_by(new)[0] in bound_by(node)]:
            if taken[0] in imports and (
                STAGED_PACKAGE not in statement or _order(taken[0])[2] == _order(new)[2]
            ):
                return
            raise StagingError(f"{module} already has something named {bound_by(new)[0]}")
        for node in imports if isinstance(new, ast.ImportFrom) else ():
            is_plain = not re.search(
                "#| as ", "".join([statement, *lines[node.lineno - 1 : node.end_lineno]])
            )
            if is_plain and _order(node)[:3] == _order(new)[:3]:
                return self.splice(module, node.lineno - 1, node.end_lineno, _joined(node, new))
        before = [node for node in imports if _order(node) < _order(new)]
        later = [node for node in imports if _order(node) > _order(new)]
        if peers := [node for node in before if _order(node)[0] == _order(new)[0]]:
            line = peers[-1].end_lineno
        elif later:
            line = later[0].lineno - 1
        else:
            line, statement = before[-1].end_lineno if before else 0, f"\n{statement}"
        self.splice(module, line, line, f"{statement}\n")


def first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _order(node: ast.stmt) -> tuple[int, bool, str, str]:
    """As isort has imports: the standard library, other packages, upstream itself, then relative ones."""
    is_from = isinstance(node, ast.ImportFrom)
    origin = "." * node.level + (node.module or "") if is_from else node.names[0].name
    top = origin.partition(".")[0]
    group = 0 if top in sys.stdlib_module_names else {"tensorrt_llm": 2, "": 3}.get(top, 1)
    return -1 if top == "__future__" else group, is_from, origin, node.names[0].name


def _joined(node: ast.ImportFrom, new: ast.ImportFrom) -> str:
    names = [alias.name for alias in node.names + new.names]
    names.sort(key=lambda name: (not name.isupper(), not name[0].isupper(), name.lower()))
    head = f"from {_order(node)[2]} import "
    if len(line := head + ", ".join(names)) > 80:
        line = textwrap.fill(f"{head}({', '.join(names)})", 80, subsequent_indent=" " * (len(head) + 1))
    return f"{line}\n"
