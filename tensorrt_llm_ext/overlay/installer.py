"""Applies the patches once `tensorrt_llm` is imported, whether that is before or after the overlay."""

from __future__ import annotations

import functools
import gc
import importlib
import threading
from pathlib import Path
from types import ModuleType

import wrapt

from .. import settings
from ..patches.record import Finding, Patch, State
from ..seams import mends, names, state
from ..seams.hooks import Form
from ..seams.source import UPSTREAM, Site, SourceTree
from ..telemetry import logger, warn_once
from . import forks
from .ledger import Ledger
from .needs import modules_of, needs_of
from .plan import Plan, all_patches
from .report import Status

_lock = threading.RLock()
_ledger = Ledger()
_wanted = False
_status: Status | None = None


def install() -> None:
    """Patches `tensorrt_llm` now if it is imported, and else as soon as it is. A second call does nothing."""
    global _wanted
    with _lock:
        if _wanted:
            return
        _wanted = True
    wrapt.register_post_import_hook(_attach, UPSTREAM)


def uninstall() -> None:
    """Restores every attribute that the overlay replaced. Shut its engines down first."""
    global _wanted, _status
    with _lock:
        _ledger.undo()
        _wanted, _status = False, None


def is_installed() -> bool:
    return _wanted


def status() -> Status:
    """The state of each patch in this process."""
    if _status is not None:
        return Status(_status)
    finding = Finding(State.PENDING, f"{UPSTREAM} is not imported")
    if not _wanted:
        finding = Finding(State.DISABLED, "the overlay is uninstalled")
    return Status({patch.name: finding for patch in all_patches()})


def _attach(upstream: ModuleType) -> None:
    global _status
    with _lock:
        if not _wanted or _status is not None:
            return
        # Syntax trees and modules are millions of objects and no garbage. Walking them doubles the time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            _status = _apply_all(SourceTree(Path(upstream.__path__[0])))
        except BaseException:
            uninstall()
            raise
        finally:
            if collecting:
                gc.enable()


def _apply_all(tree: SourceTree) -> Status:
    patches, wanted, found = all_patches(), settings.read(), Status()
    plan = Plan(tree, patches, wanted)
    for patch in patches:
        found[patch.name] = plan.assess(patch, found)
        if found[patch.name].state is State.APPLIED:
            set_before = len(_ledger.entries)
            try:
                _open_seams(patch, tree, plan.forms)
            except Exception as error:
                logger.exception("tensorrt_llm_ext failed to apply %s", patch.name)
                _ledger.undo(keep=set_before)
                found[patch.name] = Finding(State.UNSUPPORTED, f"{type(error).__name__}: {error}")
    applied = [patch for patch in patches if found[patch.name].state is State.APPLIED]
    handlers = [(hook, patch.name, each) for patch in applied for hook, each in patch.handlers]
    handlers += forks.join(patches, tree, _ledger)
    for hook in {hook for patch in patches for hook, _ in patch.handlers}:
        hook.attach([(name, each) for its, name, each in handlers if its is hook])
    # After a withdrawal, the engine that caused it gives the one warning.
    if (unsupported := found.named(State.UNSUPPORTED)) and not wanted.withdrawal:
        reasons = "".join(f"\n  {name}: {found[name].reason}" for name in unsupported)
        message = f"tensorrt_llm_ext cannot apply these patches to this TensorRT-LLM:{reasons}"
        if wanted.strict:
            raise RuntimeError(message)
        warn_once(message)
    return found


def _open_seams(patch: Patch, tree: SourceTree, forms: list[Form]) -> None:
    needs = needs_of(patch.name)
    used = needs.attributes.union(site.target for site in needs.sites(tree))
    wanted = (form for form in forms if not form.stands_for or used.intersection(form.stands_for))
    for form in (*wanted, *mends.of(patch.name, tree)):
        vars(names).update(form.aliases)
        for target, value in form.attributes.items():
            _ledger.add(Site(target), value, tree)
        for wrapping in form.wrappings.values():
            _ledger.wrap(wrapping, tree)
    for module in modules_of(patch.name):
        importlib.import_module(f"..{module}", __package__)
    for function in needs.shaped:
        function.pick(tree)
    for owner, make in state.MAKERS.items():
        (attribute := functools.cached_property(make)).__set_name__(object, "ext")
        _ledger.add(owner.member("ext"), attribute, tree)
    replaced = {target: wrapping for form in forms for target, wrapping in form.wrappings.items()}
    for hook, _ in patch.handlers:
        for wrapping in hook.wrappings:
            if tree.find(wrapping.site.target):  # else the feature is absent, or in an earlier form
                _ledger.wrap(replaced.get(wrapping.site.target, wrapping), tree)
