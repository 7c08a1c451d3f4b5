"""Decides each patch's state for one source tree."""

from __future__ import annotations

import graphlib
import importlib
import pkgutil
from collections.abc import Collection, Mapping

from .. import patches as patch_package
from .patch import Finding, Patch, State
from .source import SourceTree


def all_patches() -> list[Patch]:
    """Every patch in `patches/`, each after those that it requires."""
    modules = (
        importlib.import_module(f"{patch_package.__name__}.{module.name}")
        for module in pkgutil.iter_modules(patch_package.__path__)
    )
    by_name = {module.PATCH.name: module.PATCH for module in modules}
    order = graphlib.TopologicalSorter({name: patch.requires for name, patch in by_name.items()})
    return [by_name[name] for name in order.static_order()]


def assess(
    patch: Patch, tree: SourceTree, earlier: Mapping[str, Finding], disabled: Collection[str]
) -> Finding:
    """`APPLIED` if `patch` should be applied to `tree`; `earlier` holds the patches that it requires."""
    if patch.name in disabled:
        return Finding(State.DISABLED, "named in TLLM_EXT_DISABLE")
    if patch.probe and (finding := patch.probe(tree)):
        return finding
    for name in patch.requires:
        if not (state := earlier[name].state).fault_is_gone:
            return Finding(state, f"requires {name}, which is {state.value}")
    if mismatches := [mismatch for seam in patch.seams if (mismatch := tree.mismatch(seam))]:
        return Finding(State.UNSUPPORTED, "; ".join(mismatches))
    return Finding(State.APPLIED)
