"""Joins the overlay to a fork that has some of the features staged, and lacks others.

A wrapper stands outside the fork's own calls of its handlers. So where the order of handlers matters, the
wrapper calls the fork's too, in their places, and the fork's own calls of them do nothing.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..patches.record import Patch
from ..seams import staged, state
from ..seams.hooks import Hook, Wrapping
from ..seams.scopes import NOTHING
from ..seams.source import SourceTree
from .ledger import Ledger
from .needs import _imported, modules_of


def obstacle(patch: Patch, tree: SourceTree) -> str | None:
    """A staged feature has its own copy of the classes, and would not know the overlay's."""
    for other in () if patch.overlay_only else patch.requires:
        if staged.has_feature(tree, other):
            used = (origin[0] for module in modules_of(patch.name) for _, origin in _imported(module))
            if any(module.startswith(f"patches.{other}.") for module in used):
                return f"it shares classes with {other}, which is staged; stage it too"
    return None


def join(
    patches: Sequence[Patch], tree: SourceTree, ledger: Ledger
) -> Iterator[tuple[Hook[Any], str, object]]:
    """Call once the overlay's wrappers are set. Gives the fork's handlers that they are to call."""
    features = [patch for patch in patches if staged.has_feature(tree, patch.name)]
    if not (features and ledger.entries):
        return
    for site, make in staged.state_classes(tree):  # the fork's have only the fields that its features use
        ledger.wrap(Wrapping(site, lambda *_, make=make: make(None), plain=False), tree)
    if tree.has(staged.STEP_RESULTS):  # its sampler asks for this very class
        vars(state)["StepResults"] = staged.loaded(staged.STEP_RESULTS)
    for patch in features:
        for module in modules_of(patch.name):
            importlib.import_module(f"..{module}", __package__)
        for hook, ours in patch.handlers:
            site = staged.handler(patch.name, getattr(ours, "__name__", ""))
            is_ordered = any(other.order for each in hook.wrappings for other in each.hooks)
            is_called = all(each.site.target in ledger.entries for each in hook.wrappings)
            if is_ordered and is_called and tree.has(site):
                theirs = staged.loaded(site)
                ledger.wrap(Wrapping(site, _doing_nothing(theirs), plain=False), tree)
                yield hook, patch.name, theirs


def _doing_nothing(handler: Callable[..., object]) -> Callable[..., object]:
    """A handler of these hooks gives a scope, or nothing, or what is to take its last argument's place."""
    gives_scope = handler.__annotations__["return"] == "Scope"
    return lambda *args: NOTHING if gives_scope else args[-1]
