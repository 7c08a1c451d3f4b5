"""Applies the patches once `tensorrt_llm` is imported, whether that is before or after the overlay."""

from __future__ import annotations

import gc
import os
import threading
from pathlib import Path
from types import ModuleType

import wrapt

from ..telemetry import warn_once
from .indexed import IndexedTree
from .ledger import Ledger
from .patch import Finding, State
from .plan import VERIFY, Plan, all_patches
from .report import Status
from .source import SourceTree

UPSTREAM = "tensorrt_llm"

_lock = threading.RLock()
_ledger = Ledger(UPSTREAM)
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
            _status = _apply_all(IndexedTree(Path(upstream.__path__[0])))
        except BaseException:
            uninstall()
            raise
        finally:
            if collecting:
                gc.enable()


def _apply_all(tree: SourceTree) -> Status:
    patches = all_patches()
    plan = Plan.from_environment(tree, patches)
    found = Status()
    for patch in patches:
        found[patch.name] = plan.assess(patch, found)
        if found[patch.name].state is State.APPLIED:
            try:
                _ledger.apply(patch, tree)
            except Exception as error:
                found[patch.name] = Finding(State.UNSUPPORTED, f"{type(error).__name__}: {error}")
    if unsupported := found.named(State.UNSUPPORTED):
        reasons = "".join(f"\n  {name}: {found[name].reason}" for name in unsupported)
        message = f"tensorrt_llm_ext cannot apply these patches to this TensorRT-LLM:{reasons}"
        if os.environ.get("TLLM_EXT_STRICT") == "1":
            raise RuntimeError(message)
        warn_once(message)
    if untested := [name for name in found.named(State.APPLIED) if found[name].changed]:
        warn_once(
            f"tensorrt_llm_ext applies {', '.join(untested)} to a TensorRT-LLM that they have never run on, "
            f"since TLLM_EXT_UNTESTED=1. Check the tokens with `{VERIFY}`."
        )
    return found
