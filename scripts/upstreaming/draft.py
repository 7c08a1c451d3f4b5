"""A checkout with edits that exist only in memory, so that a failure leaves nothing behind."""

from __future__ import annotations

import ast
import functools
import sys
import textwrap
from importlib.util import resolve_name
from pathlib import Path

from tensorrt_llm_ext.seams.source import Function, Site, SourceTree, bound_by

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
        """The module and the statement that define `target`, which may be imported where it is named."""
        site = Site(target)
        module, node = self.home(site), self.find(target)
        if isinstance(node, ast.ImportFrom):
            is_package = self.path_of(module).stem == "__init__"
            package = f"tensorrt_llm.{module if is_package else module.rpartition('.')[0]}".rstrip(".")
            origin = resolve_name("." * node.level + (node.module or ""), package).partition(".")[2]
            (name,) = (alias.name for alias in node.names if (alias.asname or alias.name) == site.path[-1])
            return self.definition(f"{origin}:{name}")
        if not isinstance(node, ast.stmt):
            raise StagingError(f"missing anchor: {target}")
        return module, node

    def path_of(self, module: str) -> Path:
        if (path := self.file(module)) is None:
            raise StagingError(f"missing anchor: the module {module}")
        return path

    def lines(self, module: str) -> list[str]:
        # Bytes break only where Python's parser does; text would break at a form feed too.
        return [line.decode() for line in self.read(self.path_of(module)).splitlines(keepends=True)]

    def splice(self, module: str, start: int, stop: int, text: str) -> None:
        """Puts `text` in place of the lines from index `start` up to `stop`, with the file's line endings."""
        lines = self.lines(module)
        if lines and not lines[-1].endswith("\n"):
            lines[-1] += "\n"
        lines[start:stop] = [text.replace("\n", "\r\n") if lines and lines[0].endswith("\r\n") else text]
        self.write(self.path_of(module), "".join(lines))

    def add_import(self, module: str, statement: str) -> None:
        """Adds a top-level import of one name, in its alphabetical place where it has one."""
        (new,) = ast.parse(statement).body
        body = self.parse(module).body
        if taken := [node for node in body if bound_by(new)[0] in bound_by(node)]:
            if all(isinstance(node, (ast.Import, ast.ImportFrom)) for node in taken) and (
                "tensorrt_llm.decoding" not in statement or _order(taken[0])[2] == _order(new)[2]
            ):
                return
            raise StagingError(f"{module} already has something named {bound_by(new)[0]}")
        end = next(
            (i for i, node in enumerate(body) if isinstance(node, (*Function, ast.ClassDef))), len(body)
        )
        imports = [node for node in body[:end] if isinstance(node, (ast.Import, ast.ImportFrom))]
        if new.names[0].asname or not self._join_import(module, imports, new):
            before = [node for node in imports if _order(node) < _order(new)]
            peers = [node for node in before if _order(node)[0] == _order(new)[0]]
            later = [node for node in imports if _order(node) > _order(new)]
            if peers or not later:
                line = (peers or before)[-1].end_lineno if before else first_line(body[-1]) - 1
            else:
                line = later[0].lineno - 1
            starts_a_group = before and not peers and not later
            self.splice(module, line, line, f"\n{statement}\n" if starts_a_group else f"{statement}\n")

    def _join_import(self, module: str, imports: list[ast.stmt], new: ast.stmt) -> bool:
        """Adds the name to a statement that imports from the same module, if there is a plain one."""
        lines = self.lines(module)
        for node in imports:
            text = "".join(lines[node.lineno - 1 : node.end_lineno])
            if (
                _order(node)[:3] == _order(new)[:3]
                and _order(new)[1]
                and "#" not in text
                and " as " not in text
            ):
                names = ", ".join(sorted((alias.name for alias in node.names + new.names), key=_name_order))
                head = f"from {_order(node)[2]} import "
                wrapped = textwrap.fill(
                    f"{names})", 80, initial_indent=f"{head}(", subsequent_indent=" " * (len(head) + 1)
                )
                joined = head + names if len(head + names) <= 80 else wrapped
                self.splice(module, node.lineno - 1, node.end_lineno, f"{joined}\n")
                return True
        return False


def first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _order(node: ast.stmt) -> tuple[int, bool, str, str]:
    """As isort has imports: the standard library, other packages, upstream itself, then relative ones."""
    is_from = isinstance(node, ast.ImportFrom)
    origin = "." * node.level + (node.module or "") if is_from else node.names[0].name
    top = origin.partition(".")[0]
    group = 0 if top in sys.stdlib_module_names else {"tensorrt_llm": 2, "": 3}.get(top, 1)
    return -1 if top == "__future__" else group, is_from, origin, node.names[0].name


def _name_order(name: str) -> tuple[bool, bool, str]:
    return not name.isupper(), not name[0].isupper(), name.lower()
