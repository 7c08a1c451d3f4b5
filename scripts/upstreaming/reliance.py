"""Works out what each patch takes from upstream by reading our modules, so that no list is kept by hand."""

from __future__ import annotations

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorrt_llm_ext.overlay import Patch, Seam, SourceTree
from tensorrt_llm_ext.overlay.plan import Plan, all_patches
from tensorrt_llm_ext.overlay.source import Function, bound_by
from tensorrt_llm_ext.overlay.tested import file_hash, fingerprint, step_functions
from tensorrt_llm_ext.versions import layouts

from .draft import first_line
from .modules import OURS, closure

_NOT_UPSTREAM = ("torch.", "np.", "field", "dataclass")


def make_record(package: Path, forks: Iterable[SourceTree]) -> dict[str, Any]:
    """`forks` are `package` with some of our fixes staged: the remaining patches may apply over those."""
    tree, patches = SourceTree(package), all_patches()
    seams = {
        seam.target
        for patch in patches
        for seam in patch.seams
        if isinstance(tree.find(seam.target), Function)
    }
    # Most forks have most files in common, so each version of a file is looked at once.
    versions = defaultdict(dict)
    for each in (tree, *forks):
        for module in {*layouts.STEP_MODULES, *(Seam(target).module for target in seams)}:
            versions[module].setdefault(file_hash(each, module), each)
    step = {
        target
        for module in layouts.STEP_MODULES
        for each in versions[module].values()
        for target in step_functions(each, module)
    }
    functions = {
        target: sorted({fingerprint(each.find(target)) for each in versions[Seam(target).module].values()})
        for target in step | seams
    }
    used = {patch.name: reliance(patch, tree) for patch in patches}
    imports = {target for entry in used.values() for target in entry["imports"]}
    lines = probed_lines(package)
    modules = {Seam(target).module for target in step | seams | imports} | lines.keys()
    version = re.search(r'__version__ = "(.*)"', (package / "version.py").read_text())
    return {
        "version": version[1] if version else "the tested version",
        "patches": used,
        "files": {module: file_hash(tree, module) for module in modules},
        "functions": functions,
        "step": sorted(step),
        "lines": lines,
    }


def probed_lines(package: Path) -> dict[str, dict[str, list[int]]]:
    """By module and name, the first and last line of all that the probes look for; none if it is absent."""
    lines: dict[str, dict[str, list[int]]] = defaultdict(dict)

    class Noting(SourceTree):
        def _find_in(self, module: str, path: list[str]) -> ast.AST | None:
            node = super()._find_in(module, path)
            if self.file(module):
                lines[module][".".join(path)] = [first_line(node), node.end_lineno] if node else []
            return node

    Plan(Noting(package), all_patches(), set(), untested=True).status()
    return lines


def reliance(patch: Patch, tree: SourceTree) -> dict[str, list[str]]:
    """The names that the patch's code imports from `tree`, and those that it may read on its objects."""
    modules = closure(f"trtllm.{module}" for module in patch.modules)
    # The core takes plain values, and the adapters ask before they read.
    nodes = [OURS.parse(module) for module in modules if module.startswith("trtllm.")]
    nodes += [OURS.find(f"patches.{patch.name}:{wrapper.__name__}") for _, wrapper in patch.wrappers]
    ours = {name for module in modules for node in ast.walk(OURS.parse(module)) for name in _defined(node)}
    children = [child for node in nodes if node for child in ast.walk(node)]
    imports = {target for child in children for target in _upstream_imports(child)}
    names = {name for child in children for name in _attributes(child)} & tree.words
    # A common word proves nothing by being there, and could vanish without harm.
    specific = {name for name in names if "_" in name.strip("_") or name.startswith("_") or name.isupper()}
    return {
        "imports": sorted(target for target in imports if tree.find(target)),
        "names": sorted(specific - _python_and_torch() - (ours - _upstream_definitions(tree))),
    }


def _upstream_imports(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tensorrt_llm."):
        yield from (f"{node.module.partition('.')[2]}:{alias.name}" for alias in node.names)


def _attributes(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
        yield node.attr
    elif isinstance(node, ast.Call) and not ast.unparse(node.func).startswith(_NOT_UPSTREAM):
        yield from (keyword.arg for keyword in node.keywords if keyword.arg)
        if getattr(node.func, "id", "") == "getattr" and len(node.args) == 2:  # with no default
            yield str(getattr(node.args[1], "value", ""))


def _defined(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Attribute):
        is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
        return [node.attr] if is_own else []
    return [] if isinstance(node, (ast.Import, ast.ImportFrom)) else bound_by(node)


@functools.cache
def _upstream_definitions(tree: SourceTree) -> set[str]:
    paths = (path for pattern in layouts.NAME_SOURCES for path in tree.package.glob(pattern))
    text = "\n".join(path.read_text() for path in paths)
    return set(re.findall(r"(?:def |self\.|^    )(\w+)(?=\(|:| =)", text, re.MULTILINE))


def _python_and_torch() -> set[str]:
    import torch

    return {
        *dir(torch),
        *dir(torch.Tensor),
        *dir(torch.cuda),
        *dir(torch.nn.utils.rnn),
        *dir(object),
        *dir(int),
    }
