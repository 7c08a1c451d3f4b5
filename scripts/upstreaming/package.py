"""Makes the fork's `tensorrt_llm/decoding/` of what the patches reach, and has upstream's code call it."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from tensorrt_llm_ext.overlay.needs import modules_of, needs_of
from tensorrt_llm_ext.overlay.tested import fingerprint
from tensorrt_llm_ext.seams import names, state
from tensorrt_llm_ext.seams.hooks import Hook, Wrapping
from tensorrt_llm_ext.seams.source import STAGED_PACKAGE, SourceTree

from .draft import Draft, StagingError
from .edits import Edit, Needs, Prepend, decorate
from .modules import Module, Reference, live, wrapper_of

ROOT = f"tensorrt_llm.{STAGED_PACKAGE}"
HEADER = "# SPDX-License-Identifier: Apache-2.0\n"
#: The fork's names for two of our folders.
FOLDERS = {"seams": "serving", "patches": "features"}

_OVERLAY_ONLY = ("overlay.", "embedded.", "cli.", "verify.", "extras.", "patches.record.", "patches.trial.")
#: Written for the fork, not taken from ours.
_WRITTEN = ("", "seams.names", *FOLDERS)
_WORDS = {
    "tensorrt_llm_ext": ROOT,
    **{rf"(?<=\.){ours}\b": theirs for ours, theirs in FOLDERS.items()},
    r"\b[Uu]pstream\b": "TensorRT-LLM",
    "UpstreamCall": "PlainCall",
    r"\bUPSTREAM\b": "PACKAGE",
    r"\bthe overlay\b": "this package",
    " and the probes": "",
}
_NAMES = '''"""The executor's names, imported on first use, since its modules import ours."""

import functools
import importlib

_WHERE = {{
{rows}}}


def __getattr__(name: str) -> object:
    if name not in _WHERE:
        raise AttributeError(f"module {{__name__}} has no attribute {{name}}")
    module, _, path = _WHERE[name].partition(":")
    found = functools.reduce(getattr, path.split("."), importlib.import_module(f"tensorrt_llm.{{module}}"))
    globals()[name] = found
    return found
'''


class Package:
    def __init__(self, tree: SourceTree, candidates: Collection[str]) -> None:
        """`tree` decides the shapes. `candidates` are the patches that it has or may get as modules."""
        self._tree, self._candidates = tree, candidates
        self._module = functools.cache(lambda name: Module(name, tree))
        self._uses = functools.cache(lambda reference: list(self._used_by(*reference)))
        self._makers = functools.cache(lambda patch: list(self._find_makers(patch)))
        self._handlers = functools.cache(self._find_handlers)
        self.reach = functools.cache(self._reach)
        for name in candidates:
            needs_of(name)  # it imports their seams

    def pin(self, patch: str) -> str:
        """A fingerprint of the patch's own code, without its record and its case."""
        own = sorted(each for each in self.reach(patch) if each[1] and each[0].startswith(f"patches.{patch}"))
        found = [node for module, name in own for node in self._module(module).statements.get(name, ())]
        return fingerprint([node for node in found if not isinstance(node, (ast.Import, ast.ImportFrom))])

    def files(self, patches: Collection[str]) -> dict[Path, str]:
        reached = set().union(*map(self.reach, patches))
        kept: dict[str, set[str | None]] = {}
        for module, name in reached.union(*self._exports({module for module, _ in reached})):
            kept.setdefault(module, set()).add(name)
        used = sorted(kept.get("seams.names", set()) - {None})
        rows = "".join(f'    "{name}": "{names.SITES[name].target}",\n' for name in used)
        handling = sorted({module for patch in patches for module, _ in self._handlers(patch)})
        written = {
            "": '"""Beam search, logits processors and embedding prompts for the PyTorch executor."""\n',
            "seams": '"""The hooks that the executor offers, and what their handlers share."""\n',
            "seams.names": _NAMES.format(rows=rows),
            "patches": '"""Importing a feature declares its handlers."""\n\n'
            + "".join(f"import {ROOT}.{module}  # noqa: F401\n" for module in handling),
        }
        files = {}
        for name in kept:
            text = written.get(name) or self._module(name).text(kept[name], kept.__contains__)
            top, *rest = name.split(".")
            base = self._tree.package.joinpath(STAGED_PACKAGE, FOLDERS.get(top, top), *rest)
            is_package = name != "seams.names" and (name in written or self._module(name).is_package)
            files[base / "__init__.py" if is_package else base.with_suffix(".py")] = HEADER + _reworded(text)
        return files

    def attach(self, draft: Draft, patch: str) -> None:
        """Edits upstream's files so that they call the patch. What an earlier patch has set stays."""
        for wrapping in self._wrappings(patch):
            module, name = wrapper_of(wrapping)
            seam, target = module.rpartition(".")[2], wrapping.site.target
            Needs(target, _reworded(f"from {ROOT}.seams import {seam} as {seam}_hooks")).apply(draft)
            decorate(draft, target, f"{seam}_hooks.{name}")
        for target, maker, used in self._makers(patch):
            module, owner = draft.definition(target)
            if not re.search(r"\bext = ", "".join(draft.lines(module)[owner.lineno : owner.end_lineno])):
                if isinstance(maker, ast.Lambda):  # on the instance, the overlay's own can't take its place
                    Prepend(f"{target}.__init__", f"self.ext = {ast.unparse(maker.body)}").apply(draft, used)
                else:
                    draft.add_import(module, "import functools")
                    code = f"ext = functools.cached_property({ast.unparse(maker)})\n\n..."
                    Edit(f"{target}.__init__", None, code).apply(draft, used)
                for name in used:
                    draft.add_import(module, _reworded(f"from {ROOT}.seams.state import {name}"))
        # Last, since the features import the executor's modules.
        loading = _reworded(f"import {ROOT}.patches  # isort:skip\n")
        if loading.strip() not in map(str.strip, lines := draft.lines("")):
            draft.splice("", len(lines), len(lines), f"\n{loading}")

    def _find_handlers(self, patch: str) -> list[Reference]:
        return [(module, name) for module in modules_of(patch) for name in self._module(module).handlers()]

    def _wrappings(self, patch: str) -> list[Wrapping]:
        used = (live(module).get(name) for each in self._handlers(patch) for module, name in self._uses(each))
        found = dict.fromkeys(each for hook in used if isinstance(hook, Hook) for each in hook.wrappings)
        return [wrapping for wrapping in found if not self._tree.lacks_feature(wrapping.site)]

    def _find_makers(self, patch: str) -> Iterator[tuple[str, ast.expr, list[str]]]:
        """Each class that has an `ext`, what makes it, and the names of `seams.state` that this needs."""
        reached = self._closure(self._roots(patch))
        if any(module not in _WRITTEN and self._module(module).reads_ext(name) for module, name in reached):
            module = self._module("seams.state")
            for site, maker in zip(state.MAKERS, module.statements["MAKERS"][0].value.values, strict=True):
                used = (node.id for node in ast.walk(maker) if isinstance(node, ast.Name))
                yield site.target, maker, [name for name in used if name in module.statements]

    def _roots(self, patch: str) -> list[Reference]:
        return [(f"patches.{patch}", None), *self._handlers(patch), *map(wrapper_of, self._wrappings(patch))]

    def _reach(self, patch: str) -> set[Reference]:
        made = [("seams.state", name) for _, _, used in self._makers(patch) for name in used]
        return self._closure([*self._roots(patch), *made])

    def _exports(self, staged: set[str]) -> Iterator[set[Reference]]:
        """A package's public name arrives once all is there that it shares with any patch."""
        shared = {module for patch in self._candidates for module, _ in self.reach(patch)}
        for package in staged.difference(_WRITTEN):
            for name in self._module(package).exports:
                reached = self._closure([(package, name)])
                if shared.intersection(module for module, _ in reached) <= staged:
                    yield reached

    def _closure(self, roots: Iterable[Reference]) -> set[Reference]:
        found, pending = set(), list(roots)
        while pending:
            if (reference := pending.pop()) not in found:
                found.add(reference)
                pending += self._uses(reference)
        return found

    def _used_by(self, name: str, member: str | None) -> Iterator[Reference]:
        if f"{name}.".startswith(_OVERLAY_ONLY) or (not name and member):
            raise StagingError(f"it reaches tensorrt_llm_ext.{name or member}, which a fork does not get")
        yield (name if member else name.rpartition(".")[0]), None
        if name not in _WRITTEN:
            module = self._module(name)
            yield from module.uses(member)
            if member is None and module.is_core and not module.exports:  # the core's modules go whole
                yield from ((name, each) for each in module.statements)


def _reworded(text: str) -> str:
    return functools.reduce(lambda text, entry: re.sub(*entry, text), _WORDS.items(), text)
