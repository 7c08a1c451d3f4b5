"""Sets wrappers on upstream's classes and modules, and takes them off again."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType

import wrapt

from ..seams.hooks import Wrapping
from ..seams.serve import LOADED_ON_DEMAND
from ..seams.source import UPSTREAM, Site, SourceTree

#: Given a class or a module, and a list that is emptied to switch the result off.
Replace = Callable[[object, list[bool]], object]


class Ledger:
    def __init__(self) -> None:
        #: Oldest first.
        self.entries: dict[str, _Entry] = {}

    def wrap(self, wrapping: Wrapping, tree: SourceTree) -> None:
        """Does nothing where the function has its wrapper already."""

        def replace(owner: object, enabled: list[bool]) -> object:
            original = vars(owner)[wrapping.site.path[-1]]
            wrap = _wrap_method if _is_ordinary_method(owner, original) else _wrap
            return (_wrap_plainly if wrapping.plain else wrap)(wrapping.wrapper, original, enabled)

        self._set(wrapping.site, tree.home(wrapping.site), replace)

    def add(self, site: Site, value: object, tree: SourceTree) -> None:
        """Gives a class a member that it lacks."""
        home = tree.home(Site(site.target.rpartition(".")[0]))
        self._set(site, home, lambda owner, _: vars(owner).get(site.path[-1], value))

    def undo(self, keep: int = 0) -> None:
        while len(self.entries) > keep:
            self.entries.popitem()[1].undo()

    def _set(self, site: Site, home: str, replace: Replace) -> None:
        if site.target in self.entries:
            return
        entry = self.entries[site.target] = _Entry(site.path, replace)
        module = f"{UPSTREAM}.{home}"
        if site.module.startswith(LOADED_ON_DEMAND) and module not in sys.modules:
            wrapt.register_post_import_hook(entry.make, module)
        else:
            entry.make(importlib.import_module(module))


class _Entry:
    """One name that we set. It may be undone before it is made, since an import hook can't be removed."""

    def __init__(self, path: list[str], replace: Replace) -> None:
        *self._owners, self._name = path
        self._replace, self._enabled = replace, [True]
        self._made: tuple[object, object, object] | None = None

    def make(self, module: ModuleType) -> None:
        if self._enabled:
            owner: object = functools.reduce(getattr, self._owners, module)
            original = vars(owner).get(self._name)
            setattr(owner, self._name, ours := self._replace(owner, self._enabled))
            self._made = owner, original, ours

    def undo(self) -> None:
        """Where another library has wrapped our wrapper since, both stay, and ours hands every call on."""
        self._enabled.clear()
        if self._made and vars(owner := self._made[0]).get(self._name) is self._made[2]:
            if (original := self._made[1]) is None:
                delattr(owner, self._name)
            else:
                setattr(owner, self._name, original)


def _wrap(wrapper: Callable[..., object], original: Callable[..., object], enabled: list[bool]) -> object:
    def call(bound: object, instance: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        return wrapper(bound, instance, *args, **kwargs)

    return wrapt.FunctionWrapper(original, call, enabled)  # type: ignore[arg-type]


def _wrap_plainly(
    wrapper: Callable[..., object], method: Callable[..., object], enabled: list[bool]
) -> object:
    """What `torch.compile` traces is left alone."""
    from torch.compiler import is_compiling

    @functools.wraps(method)
    def call(instance: object, *args: object, **kwargs: object) -> object:
        if is_compiling() or not enabled:
            return method(instance, *args, **kwargs)
        return wrapper(functools.partial(method, instance), instance, *args, **kwargs)

    return call


def _wrap_method(
    wrapper: Callable[..., object], method: Callable[..., object], enabled: list[bool]
) -> object:
    """Takes half the time of a proxy, which shows in a step that is bound by the host."""

    @functools.wraps(method)
    def call(instance: object, /, *args: object, **kwargs: object) -> object:
        if enabled:
            return wrapper(method.__get__(instance), instance, *args, **kwargs)
        return method(instance, *args, **kwargs)

    return call


def _is_ordinary_method(owner: object, member: object) -> bool:
    is_async = inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)
    return isinstance(owner, type) and inspect.isfunction(member) and not is_async
