"""Sets wrappers on upstream's classes and modules, and takes them off again."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from ..versions import layouts
from .patch import Patch
from .source import SourceTree


class Ledger:
    def __init__(self, package: str) -> None:
        self._package = package
        #: What undoes each wrapper, oldest first.
        self._reversals: list[Callable[[], None]] = []

    def apply(self, patch: Patch, tree: SourceTree) -> None:
        """Sets all of the patch's wrappers, or raises and sets none."""
        for module in patch.modules:
            importlib.import_module(f"..trtllm.{module}", __package__)
        mark = len(self._reversals)
        try:
            for seam, wrapper in patch.wrappers:
                if layouts.is_moot(seam, tree):
                    continue
                module = f"{self._package}.{tree.home(seam)}"
                setting = _Setting(seam.path, wrapper)
                self._reversals.append(setting.undo)
                if seam.module.startswith(layouts.LOADED_ON_DEMAND) and module not in sys.modules:
                    wrapt.register_post_import_hook(setting.make, module)
                else:
                    setting.make(importlib.import_module(module))
        except BaseException:
            self.undo(mark)
            raise

    def undo(self, mark: int = 0) -> None:
        while len(self._reversals) > mark:
            self._reversals.pop()()


class _Setting:
    """One wrapper at one seam. It may be undone before it is made, since an import hook can't be removed."""

    def __init__(self, path: list[str], wrapper: Callable[..., Any]) -> None:
        *self._owners, self._name = path
        self._wrapper = wrapper
        self._replaced: tuple[object, str, object] | None = None
        self._wanted = True

    def make(self, module: ModuleType) -> None:
        if self._wanted:
            owner = functools.reduce(getattr, self._owners, module)
            original = vars(owner)[self._name]
            setattr(owner, self._name, _wrapped(original, self._wrapper))
            self._replaced = owner, self._name, original

    def undo(self) -> None:
        self._wanted = False
        if self._replaced:
            setattr(*self._replaced)


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    if isinstance(original, (staticmethod, classmethod)):
        return type(original)(_wrapped(original.__func__, wrapper))

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call
