"""Decides each patch's state for one source tree."""

from __future__ import annotations

import graphlib
import importlib
import os
import pkgutil
from collections.abc import Mapping, Sequence

from .. import patches as patch_package
from ..versions import layouts
from .patch import Finding, Patch, State
from .report import Status
from .source import SourceTree
from .tested import Comparison, record

VERIFY = "python -m tensorrt_llm_ext verify --model NAME_OR_DIR"


def all_patches() -> list[Patch]:
    """Every patch in `patches/`, each after those that it requires."""
    modules = (
        importlib.import_module(f"{patch_package.__name__}.{module.name}")
        for module in pkgutil.iter_modules(patch_package.__path__)
    )
    by_name = {module.PATCH.name: module.PATCH for module in modules}
    earlier = {name: patch.requires + patch.guarded_by for name, patch in by_name.items()}
    order = graphlib.TopologicalSorter(earlier)
    return [by_name[name] for name in order.static_order()]


def disabled_names(patches: Sequence[Patch]) -> set[str]:
    names = {name.strip() for name in os.environ.get("TLLM_EXT_DISABLE", "").split(",")} - {""}
    known = [patch.name for patch in patches]
    if unknown := names.difference(known):
        # A misspelt name would leave on what the operator meant to switch off.
        raise ValueError(
            f"TLLM_EXT_DISABLE names no such patch: {', '.join(sorted(unknown))}. "
            f"The patches are: {', '.join(known)}"
        )
    return names


class Plan:
    def __init__(
        self, tree: SourceTree, patches: Sequence[Patch], disabled: set[str], untested: bool
    ) -> None:
        """`untested` lets every patch apply to functions that differ from those that it has run with."""
        self._tree, self._patches, self._disabled, self._untested = tree, patches, disabled, untested
        self._comparison = Comparison(tree)

    @classmethod
    def from_environment(cls, tree: SourceTree, patches: Sequence[Patch]) -> Plan:
        return cls(tree, patches, disabled_names(patches), os.environ.get("TLLM_EXT_UNTESTED") == "1")

    def status(self) -> Status:
        """The states that importing the overlay over this tree should end in."""
        found = Status()
        for patch in self._patches:
            found[patch.name] = self.assess(patch, found)
        return found

    def assess(self, patch: Patch, earlier: Mapping[str, Finding]) -> Finding:
        """`APPLIED` if `patch` should be applied; `earlier` holds the patches that it requires."""
        if patch.name in self._disabled:
            return Finding(State.DISABLED, "named in TLLM_EXT_DISABLE")
        try:
            return self._probe(patch) or self._fit(patch, earlier)
        except (SyntaxError, OSError) as error:
            return Finding(State.UNSUPPORTED, f"the source can't be read: {error}")

    def _probe(self, patch: Patch) -> Finding | None:
        if layouts.has_fix(patch.name, self._tree):
            return Finding(State.ALREADY_UPSTREAM, "this fix is in the source")
        if patch.name in layouts.OVERLAY_ONLY:
            others = [other.name for other in self._patches if other.name not in layouts.OVERLAY_ONLY]
            if others and all(map(self._is_fixed, others)):
                return Finding(State.NOT_NEEDED, "no other patch applies")
        return patch.probe(self._tree) if patch.probe else None

    def _is_fixed(self, name: str) -> bool:
        """Whether the tree lacks that patch's fault, so that it doesn't matter if the patch is disabled."""
        finding = self._probe(next(patch for patch in self._patches if patch.name == name))
        return finding is not None and finding.state.fault_is_gone

    def _fit(self, patch: Patch, earlier: Mapping[str, Finding]) -> Finding:
        seams = [seam for seam in patch.seams if not layouts.is_moot(seam, self._tree)]
        mismatches = [*filter(None, map(self._tree.mismatch, seams)), *self._comparison.missing_names(patch)]
        missing = tuple(dict.fromkeys(mismatches))
        for name in patch.requires:
            if not (state := earlier[name].state).fault_is_gone and not self._is_fixed(name):
                return Finding(state, f"requires {name}, which is {state.value}", missing)
        for name in patch.guarded_by:
            if name in earlier and earlier[name].state is State.UNSUPPORTED:
                return Finding(State.UNSUPPORTED, f"is guarded by {name}, which is unsupported", missing)
        if missing:
            obstacle = None if patch.name in layouts.SMALL else layouts.known_obstacle(self._tree)
            return Finding(State.UNSUPPORTED, obstacle or "; ".join(missing), missing)
        if patch.name in layouts.SMALL or not (changed := self._comparison.changed_functions(patch)):
            return Finding(State.APPLIED)
        shown = [target.partition(":")[2] for target in changed[:2]]
        functions = ", ".join(shown) + (f" and {len(changed) - 2} more" if len(changed) > 2 else "")
        difference = f"untested: changed since {record()['version']}: {functions}"
        if self._untested:
            return Finding(State.APPLIED, difference, changed=tuple(changed))
        advice = f"set TLLM_EXT_UNTESTED=1 to apply it, and check the tokens with `{VERIFY}`"
        return Finding(State.UNSUPPORTED, f"{difference}; {advice}", changed=tuple(changed))
