"""A quicker way to probe the very files that were tested."""

from __future__ import annotations

import ast
import functools
from pathlib import Path

from .source import SourceTree
from .tested import record, short_hash


class IndexedTree(SourceTree):
    """Parses only a definition's lines where the file is the tested one. That halves the probes' time."""

    def __init__(self, package: Path) -> None:
        super().__init__(package)
        self._tested_lines = functools.cache(self._lines_if_tested)
        self._parse_lines = functools.cache(self._parse_statement)

    def _find_in(self, module: str, path: list[str]) -> ast.AST | None:
        span = record()["lines"].get(module, {}).get(".".join(path))
        if span is None or not self._tested_lines(module):
            return super()._find_in(module, path)
        return self._parse_lines(module, *span) if span else None

    def _lines_if_tested(self, module: str) -> list[bytes]:
        path = self.file(module)
        text = self.read(path) if path else b""
        return text.splitlines(keepends=True) if short_hash(text) == record()["files"].get(module) else []

    def _parse_statement(self, module: str, first: int, last: int) -> ast.AST:
        text = b"".join(self._tested_lines(module)[first - 1 : last])
        if not text[:1].isspace():
            return ast.parse(text).body[0]
        (owner,) = ast.parse(b"class Owner:\n" + text).body
        assert isinstance(owner, ast.ClassDef)
        return owner.body[0]
