"""A hash of syntax, by which the stager pins its edits."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterator

_NO_BEHAVIOUR = ("annotation", "returns", "type_comment", "kind", "ctx")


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
