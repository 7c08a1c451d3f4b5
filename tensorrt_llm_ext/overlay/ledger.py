"""Sets wrappers on upstream's classes and modules, and takes them off again."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from ..versions import layouts
from .patch import Patch
from .source import SourceTree


class Ledger:
    def __init__(self, package: str) -> None:
        self._package = package
        self._originals: list[tuple[object, str, object]] = []

    def apply(self, patch: Patch, tree: SourceTree) -> None:
        """Sets all of the patch's wrappers, or raises and sets none."""
        for module in patch.modules:
            importlib.import_module(f"..trtllm.{module}", __package__)
        mark = len(self._originals)
        try:
            for seam, wrapper in patch.wrappers:
                if layouts.is_moot(seam, tree):
                    continue
                *owners, name = seam.path
                module_object = importlib.import_module(f"{self._package}.{tree.home(seam)}")
                owner = functools.reduce(getattr, owners, module_object)
                original = vars(owner)[name]
                setattr(owner, name, _wrapped(original, wrapper))
                self._originals.append((owner, name, original))
        except BaseException:
            self.undo(mark)
            raise

    def undo(self, mark: int = 0) -> None:
        while len(self._originals) > mark:
            setattr(*self._originals.pop())


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    if isinstance(original, (staticmethod, classmethod)):
        return type(original)(_wrapped(original.__func__, wrapper))

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call
