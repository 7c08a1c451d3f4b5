"""Works out what a patch takes from upstream by reading our own source, so that no list is kept by hand.

Reading rather than importing gives the answer for a checkout too, on a machine without torch.
"""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..seams import names
from ..seams.hooks import Hook, Shaped
from ..seams.source import Site, SourceTree, bound_by

_ROOT = __name__.rpartition(".overlay.")[0]
_OURS = SourceTree(Path(__file__).parents[1])
_PROTOCOLS = ("seams.api", "seams.engine")
#: Importing it would load TensorRT-LLM.
_SAMPLER = "seams.sampler"
#: Members of our Protocols that upstream's Python never names: they are its bindings' or a library's.
_NEVER_NAMED = ("_replace", "add_new_tokens", "get_text_config", "model_fields_set")

#: A module of ours, and a name in it. The name is None for the module itself.
Reference = tuple[str, str | None]


@dataclass
class Needs:
    fixed: list[Site] = field(default_factory=list)
    shaped: list[Shaped[..., object]] = field(default_factory=list)
    #: What it reads or sets on upstream's objects.
    attributes: set[str] = field(default_factory=set)

    def sites(self, tree: SourceTree) -> list[Site]:
        found = [*self.fixed, *(site for function in self.shaped for site in function.fitting(tree)[0])]
        return [site for site in dict.fromkeys(found) if not tree.lacks_feature(site)]

    def add(self, need: Site | Shaped[..., object] | Hook[object]) -> None:
        if isinstance(need, Hook):
            for each in (*(wrapping.site for wrapping in need.wrappings), *need.needs):
                self.add(each)
        elif isinstance(need, Shaped):
            self.shaped.append(need)
        else:
            self.fixed.append(need)


def modules_of(patch_name: str) -> list[str]:
    """The patch's file, or the files of its folder, relative to our package."""
    folder = _OURS.package / "patches" / patch_name
    inner = sorted(path.stem for path in folder.glob("[!_]*.py"))
    return [f"patches.{patch_name}", *(f"patches.{patch_name}.{stem}" for stem in inner)]


@functools.cache
def needs_of(patch_name: str) -> Needs:
    """Follows every name from the patch's own files through `patches/` and `seams/`."""
    needs = Needs()
    seen: list[Reference] = [(module, None) for module in modules_of(patch_name)]
    for module, name in seen:  # it grows
        if module == "seams.names":
            needs.add(names.SITES[str(name)])
            continue
        if module.startswith("seams.") and module not in (*_PROTOCOLS, _SAMPLER):
            live = vars(importlib.import_module(f"{_ROOT}.{module}"))
            for need in live.get("NEEDS", ()):
                needs.add(need)
            if isinstance(value := live.get(name or ""), (Hook, Shaped)):
                needs.add(value)
                continue
        references, attributes = _read(module, name)
        needs.attributes |= attributes & described_attributes()
        seen += [reference for reference in references if reference not in seen]
    return needs


@functools.cache
def described_attributes() -> frozenset[str]:
    """The members of the Protocols. A common word proves nothing by being there, and is left out."""
    modules = (_OURS.parse(module) for module in _PROTOCOLS)
    classes = (node for module in modules if module for node in module.body if isinstance(node, ast.ClassDef))
    members = (name for owner in classes for member in owner.body for name in bound_by(member))
    telling = (name for name in members if "_" in name and not name.startswith(("__", "ext_", "model_copy")))
    return frozenset(telling).difference(_NEVER_NAMED)


@functools.cache
def _read(module: str, name: str | None) -> tuple[list[Reference], set[str]]:
    """What a definition, or a whole module, refers to; and the attributes that it names."""
    top = _OURS.parse(module)
    if top is None:
        return [], set()
    known: dict[str, Reference] = dict(_imported(module))
    if name is not None:
        known |= {
            bound: (module, bound) for node in top.body for bound in bound_by(node) if bound not in known
        }
    references: list[Reference] = []
    attributes = set()
    whole = name is None or module == _SAMPLER
    for statement in top.body:
        for node in ast.walk(statement) if whole or name in bound_by(statement) else ():
            if isinstance(node, ast.Attribute):
                attributes.add(node.attr)
                if (owner := known.get(getattr(node.value, "id", ""))) and owner[1] is None:
                    references.append((owner[0], node.attr))
            elif isinstance(node, ast.Name) and (found := known.get(node.id)) and found[1] is not None:
                references.append(found)
    return [
        found for found in dict.fromkeys(references) if found[0].startswith(("seams.", "patches."))
    ], attributes


@functools.cache
def _imported(module: str) -> list[tuple[str, Reference]]:
    path, top = _OURS.file(module), _OURS.parse(module)
    assert path is not None and top is not None
    package = f"{_ROOT}.{module if path.stem == '__init__' else module.rpartition('.')[0]}"

    def bindings(node: ast.ImportFrom) -> Iterator[tuple[str, Reference]]:
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        source = source.removeprefix(_ROOT).lstrip(".")
        for alias in node.names:
            inner = f"{source}.{alias.name}".lstrip(".")
            yield alias.asname or alias.name, (inner, None) if _OURS.file(inner) else (source, alias.name)

    relative = (node for node in ast.walk(top) if isinstance(node, ast.ImportFrom) and node.level)
    return [binding for node in relative for binding in bindings(node)]
