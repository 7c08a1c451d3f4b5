"""Makes the fork's `tensorrt_llm/decoding/` from our own modules, so that there is one copy of the logic."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Collection, Iterable
from importlib.util import resolve_name

from tensorrt_llm_ext.overlay import Seam
from tensorrt_llm_ext.overlay.source import bound_by
from tensorrt_llm_ext.versions.layouts import STAGED_PACKAGE

from .draft import Draft, StagingError, first_line
from .modules import OURS, closure, relative_imports

ROOT = f"tensorrt_llm.{STAGED_PACKAGE}"
#: The fork's name for `trtllm/`, which upstream's files use for their bindings.
SERVING = "serving"
HEADER = "# SPDX-License-Identifier: Apache-2.0\n"

_OVERLAY_ONLY = ("overlay", "patches", "embedded", "cli", "verify", "extras")
_INITS = {
    "": '"""Beam search, logits processors and embedding prompts for the PyTorch executor."""\n',
    "trtllm": '''"""The executor's side of this package.

These modules import the executor's, and those call back into them, so each loads on first use.
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
''',
    "decorators": '''"""Decorators for the executor's functions, one module for each feature."""

import functools
from collections.abc import Callable
from typing import Any


def around(body: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a decorator of `body`, which is given the decorated function and then its arguments."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return body(function, *args, **kwargs)

        return call

    return decorate
''',
}


def add_modules(draft: Draft, modules: Iterable[str]) -> None:
    for module in closure(modules):
        if module.partition(".")[0] in _OVERLAY_ONLY:
            raise StagingError(f"the fix imports tensorrt_llm_ext.{module}, which a fork does not get")
        path = OURS.file(module)
        _add(draft, module, path.stem == "__init__", _INITS.get(module) or path.read_text("utf-8"))


def add_modules_named_in(draft: Draft, node: ast.AST) -> bool:
    """Adds each module named as `serving.<module>` or `trtllm.<module>`, and says if there is any."""
    named = [
        f"trtllm.{child.attr}"
        for child in ast.walk(node)
        if isinstance(child, ast.Attribute) and getattr(child.value, "id", "") in (SERVING, "trtllm")
    ]
    add_modules(draft, named)
    return bool(named)


def add_decorators(draft: Draft, patch_name: str, wrappers: Collection[str]) -> None:
    """Turns those wrappers of a patch file into a module of decorators."""
    module = f"patches.{patch_name}"
    definitions, imports = _needed_for(module, wrappers)
    texts = [
        f"@around\n{_text(module, node, decorators=False)}"
        if bound_by(node)[0] in wrappers
        else _text(module, node)
        for node in definitions
    ]
    imports = [re.sub(r"\btrtllm\b", SERVING, statement) for statement in imports]
    absolute = [statement for statement in imports if not statement.startswith("from .")]
    relative = [statement for statement in imports if statement.startswith("from .")]
    head = "\n\n".join(filter(None, ["\n".join(absolute), "\n".join([*relative, "from . import around"])]))
    body = "\n\n\n".join(re.sub(r"(?<![\w.])trtllm\.", f"{SERVING}.", text) for text in texts)
    for node in definitions:
        add_modules_named_in(draft, node)
    add_modules(draft, relative_imports(ast.parse("\n".join(relative).replace(SERVING, "trtllm")), "patches"))
    _add(draft, "decorators", True, _INITS["decorators"])
    _add(draft, f"decorators.{patch_name}", False, f"{head}\n\n\n{body}\n")


def excerpt(target: str) -> tuple[str, list[str]]:
    """The text of one of our definitions with those that it uses, and the absolute imports that they need."""
    seam = Seam(target)
    definitions, imports = _needed_for(seam.module, seam.path)
    package = f"{ROOT}.{seam.module.rpartition('.')[0]}".replace(".trtllm", f".{SERVING}")
    absolute = [
        re.sub(r"(?<=^from )\.\S*", lambda name: resolve_name(name[0], package), line) for line in imports
    ]
    return _renamed("\n\n\n".join(_text(seam.module, node) for node in definitions)), absolute


def import_into(draft: Draft, module: str, statement: str) -> None:
    """Adds an import to one of upstream's modules, and the module of ours that it may name to the fork."""
    (node,) = ast.parse(statement).body
    origin = getattr(node, "module", "")
    for alias in node.names:
        if origin.startswith(ROOT):
            ours = origin.removeprefix(ROOT).replace(f".{SERVING}", ".trtllm")
            add_modules(draft, relative_imports(ast.parse(f"from {ours or '.'} import {alias.name}"), ""))
        if origin != f"tensorrt_llm.{module}":
            draft.add_import(module, f"{f'from {origin} ' if origin else ''}import {ast.unparse(alias)}")


def free_names(node: ast.AST) -> set[str]:
    children = list(ast.walk(node))
    names = [child for child in children if isinstance(child, ast.Name)]
    bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    bound |= {child.arg for child in children if isinstance(child, ast.arg)}
    bound |= {child.name for child in children if isinstance(child, ast.ExceptHandler)}
    bound |= {name for child in children for name in bound_by(child)}
    return {name.id for name in names} - bound - set(dir(builtins))


def _needed_for(module: str, names: Collection[str]) -> tuple[list[ast.stmt], list[str]]:
    """The top-level definitions that `names` reach, in order, and their imports cut down to what they use."""
    body = OURS.parse(module).body
    needed, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            for node in body:
                if name in bound_by(node) and not isinstance(node, (ast.Import, ast.ImportFrom)):
                    is_wrapper = module.startswith("patches.") and name in names
                    parts = [node.args, *node.body, *filter(None, [node.returns])] if is_wrapper else [node]
                    pending += [n.id for part in parts for n in ast.walk(part) if isinstance(n, ast.Name)]
    definitions, imports = [], []
    for node in body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            if used := [alias for alias in node.names if (alias.asname or alias.name) in needed]:
                imports.append(ast.unparse(type(node)(**{**dict(ast.iter_fields(node)), "names": used})))
        elif needed.intersection(bound_by(node)):
            definitions.append(node)
    if unknown := set(names).difference(*map(bound_by, definitions)):
        raise StagingError(f"tensorrt_llm_ext.{module} does not define {', '.join(sorted(unknown))}")
    return definitions, imports


def _text(module: str, node: ast.stmt, decorators: bool = True) -> str:
    lines = OURS.file(module).read_text("utf-8").splitlines()
    start = (first_line(node) if decorators else node.lineno) - 1
    while decorators and lines[start - 1].startswith("#"):
        start -= 1
    return "\n".join(lines[start : node.end_lineno])


def _add(draft: Draft, module: str, is_package: bool, text: str) -> None:
    parts = [SERVING if part == "trtllm" else part for part in module.split(".") if part]
    base = draft.package.joinpath(STAGED_PACKAGE, *parts)
    if parts:
        _add(draft, "", True, _INITS[""])
    path = base / "__init__.py" if is_package else base.with_suffix(".py")
    text = HEADER + _renamed(text)
    if not draft.holds(path):
        draft.write(path, text)
    elif draft.read(path).decode().replace("\r\n", "\n") != text:
        raise StagingError(f"{path} is there already and is not ours as it is now: stage all patches afresh")


def _renamed(text: str) -> str:
    return text.replace("tensorrt_llm_ext", ROOT)
