"""A checkout with edits that exist only in memory, so that a failure leaves nothing behind."""

from __future__ import annotations

import ast
from importlib.util import resolve_name
from pathlib import Path

from tensorrt_llm_ext.overlay import Seam, SourceTree
from tensorrt_llm_ext.overlay.source import Function, bound_by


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

    def copy(self) -> Draft:
        other = Draft(self.package)
        other.written, other._modules = dict(self.written), dict(self._modules)
        return other

    def write(self, path: Path, text: str) -> None:
        self.written[path] = text.encode()
        for module in [name for name, node in self._modules.items() if not node or self.file(name) == path]:
            del self._modules[module]

    def definition(self, target: str) -> tuple[str, ast.stmt]:
        """The module and the statement that define `target`, which may be imported where it is named."""
        seam = Seam(target)
        module, node = self.home(seam), self.find(target)
        if isinstance(node, ast.ImportFrom):
            is_package = self.path_of(module).stem == "__init__"
            package = f"tensorrt_llm.{module if is_package else module.rpartition('.')[0]}".rstrip(".")
            origin = resolve_name("." * node.level + (node.module or ""), package).partition(".")[2]
            (name,) = (alias.name for alias in node.names if (alias.asname or alias.name) == seam.path[-1])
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
                "tensorrt_llm.decoding" not in statement or ast.unparse(taken[0]) == statement
            ):
                return
            raise StagingError(f"{module} already has something named {bound_by(new)[0]}")
        first_definition = next((node for node in body if isinstance(node, (*Function, ast.ClassDef))), None)
        head = body[: body.index(first_definition)] if first_definition else body
        imports = [node for node in head if isinstance(node, (ast.Import, ast.ImportFrom))]
        peers = [node for node in imports if _group(node) == _group(new)] or imports
        later = next((node for node in peers if _group(node) == _group(new) and _key(node) > _key(new)), None)
        line = later.lineno - 1 if later else peers[-1].end_lineno if peers else first_line(body[-1]) - 1
        self.splice(module, line, line, f"{statement}\n")


def first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _origin(node: ast.stmt) -> str:
    return "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else node.names[0].name


def _group(node: ast.stmt) -> str:
    top = _origin(node).partition(".")[0]
    return top if top in ("", "tensorrt_llm", "__future__") else "other"


def _key(node: ast.stmt) -> tuple[bool, str]:
    return isinstance(node, ast.ImportFrom), _origin(node)
