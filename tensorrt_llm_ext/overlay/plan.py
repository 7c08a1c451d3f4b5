"""Decides each patch's state for one source tree."""

from __future__ import annotations

import functools
import graphlib
import importlib
import pkgutil
from collections.abc import Mapping, Sequence

from .. import patches as patch_package
from ..patches.record import Finding, Patch, State
from ..seams.hooks import Form
from ..seams.later import FORMS
from ..seams.source import SourceTree, has_staged_fix, known_obstacle
from ..settings import Settings
from . import forks
from .needs import needs_of
from .report import Status

#: The patch that guards all those that can change tokens.
_CHECK = "self_check"


def all_patches() -> list[Patch]:
    """Every patch in `patches/`, each after those that it requires."""
    modules = (
        importlib.import_module(f"{patch_package.__name__}.{module.name}")
        for module in pkgutil.iter_modules(patch_package.__path__)
    )
    by_name = {module.PATCH.name: module.PATCH for module in modules if hasattr(module, "PATCH")}
    earlier = {name: patch.requires + patch.guarded_by for name, patch in by_name.items()}
    order = graphlib.TopologicalSorter(earlier)
    first = (*by_name[_CHECK].requires, _CHECK)
    return [by_name[name] for name in sorted(order.static_order(), key=lambda name: name not in first)]


class Plan:
    def __init__(self, tree: SourceTree, patches: Sequence[Patch], settings: Settings) -> None:
        self._tree, self._settings = tree, settings
        self._patches = {patch.name: patch for patch in patches}
        if unknown := settings.disable.difference(self._patches):
            # A misspelt name would leave on what the operator meant to switch off.
            raise ValueError(
                f"TLLM_EXT_DISABLE names no such patch: {', '.join(sorted(unknown))}. "
                f"The patches are: {', '.join(self._patches)}"
            )

    def status(self) -> Status:
        """The states that importing the overlay over this tree should end in."""
        found = Status()
        for patch in self._patches.values():
            found[patch.name] = self.assess(patch, found)
        return found

    def assess(self, patch: Patch, earlier: Mapping[str, Finding]) -> Finding:
        """`APPLIED` if `patch` should be applied; `earlier` holds the patches that it requires."""
        if patch.name in self._settings.disable:
            return Finding(State.DISABLED, "named in TLLM_EXT_DISABLE")
        try:
            return self._probe(patch) or self._fit(patch, earlier)
        except (SyntaxError, OSError) as error:
            return Finding(State.UNSUPPORTED, f"the source can't be read: {error}")

    @functools.cached_property
    def forms(self) -> list[Form]:
        """Those in which the tree has a seam."""
        needs = [needs_of(name) for name in self._patches]
        failed = {
            site.target for each in needs for site in each.sites(self._tree) if not self._tree.has(site)
        }
        failed.update(*(each.attributes - self._tree.words for each in needs))
        wanted = (form for form in FORMS if failed.issuperset(form.stands_for[:1]))
        return [form for form in wanted if all(map(self._tree.has, form.has))]

    def _probe(self, patch: Patch) -> Finding | None:
        if has_staged_fix(self._tree, patch.name):
            return Finding(State.ALREADY_UPSTREAM, "this fix is in the source")
        if patch.overlay_only:
            others = [other.name for other in self._patches.values() if not other.overlay_only]
            if others and all(map(self._is_fixed, others)):
                return Finding(State.NOT_NEEDED, "no other patch applies")
        if reason := forks.obstacle(patch, self._tree):
            return Finding(State.UNSUPPORTED, reason)
        return patch.probe(self._tree) if patch.probe else None

    def _is_fixed(self, name: str) -> bool:
        """Whether the tree lacks that patch's fault, so that it doesn't matter if the patch is disabled."""
        finding = self._probe(self._patches[name])
        return finding is not None and finding.state.fault_is_gone

    def _fit(self, patch: Patch, earlier: Mapping[str, Finding]) -> Finding:
        withdrawal = self._settings.withdrawal
        if withdrawal and (patch.can_change_tokens or (withdrawal.whole and not patch.overlay_only)):
            return Finding(State.UNSUPPORTED, withdrawal.reason)
        excused = {name for form in self.forms for name in form.stands_for}
        needs = needs_of(patch.name)
        sites = needs.sites(self._tree)
        mismatches = (self._tree.mismatch(site) for site in sites if site.target not in excused)
        missing = tuple(dict.fromkeys(filter(None, mismatches)))
        if unnamed := sorted(needs.attributes - excused - self._tree.words):
            missing += (f"nothing is named {', '.join(unnamed)}",)
        for name in patch.requires:
            if not (state := earlier[name].state).fault_is_gone and not self._is_fixed(name):
                return Finding(state, f"requires {name}, which is {state.value}", missing, name)
        for name in patch.guarded_by:
            if name in earlier and earlier[name].state is State.UNSUPPORTED:
                reason = f"is guarded by {name}, which is unsupported"
                return Finding(State.UNSUPPORTED, reason, missing, name)
        if missing:
            obstacle = patch.can_change_tokens and known_obstacle(self._tree)
            return Finding(State.UNSUPPORTED, obstacle or "; ".join(missing), missing)
        check = None if self._settings.untested else earlier.get(_CHECK)
        if patch.can_change_tokens and check and check.state is State.UNSUPPORTED:
            reason = (
                "the start-up check can't run here; set TLLM_EXT_UNTESTED=1 to do without, and run `verify`"
            )
            return Finding(State.UNSUPPORTED, known_obstacle(self._tree) or reason)
        return Finding(State.APPLIED)
