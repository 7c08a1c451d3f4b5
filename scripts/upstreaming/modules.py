"""Our own modules, and which of them need which."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

import tensorrt_llm_ext
from tensorrt_llm_ext.overlay import SourceTree

#: Modules are named relative to the package, as in "trtllm.sampler".
OURS = SourceTree(Path(tensorrt_llm_ext.__file__).parent)


def closure(modules: Iterable[str]) -> list[str]:
    """`modules`, their packages, and all that those import of ours, inside functions too."""
    found: set[str] = set()
    pending = list(modules)
    while pending:
        if (module := pending.pop()) and module not in found:
            found.add(module)
            pending += [module.rpartition(".")[0], *_imported_by(module)]
    return sorted(found)


def relative_imports(node: ast.AST, package: str) -> Iterator[str]:
    for statement in ast.walk(node):
        if isinstance(statement, ast.ImportFrom) and statement.level:
            name = "." * statement.level + (statement.module or "")
            base = resolve_name(name, f"root.{package}".rstrip(".")).partition(".")[2]
            members = (f"{base}.{alias.name}".lstrip(".") for alias in statement.names)
            yield from (base, *filter(OURS.file, members))


@functools.cache
def _imported_by(module: str) -> list[str]:
    path, node = OURS.file(module), OURS.parse(module)
    if path is None or node is None:
        raise ValueError(f"tensorrt_llm_ext has no module {module}")
    return list(relative_imports(node, module if path.stem == "__init__" else module.rpartition(".")[0]))
