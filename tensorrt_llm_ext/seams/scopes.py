"""Shows upstream's code other values and objects than its own."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

Inner = TypeVar("Inner")

#: What a handler returns to enclose one of upstream's calls.
Scope = contextlib.AbstractContextManager[None]
NOTHING: Scope = contextlib.nullcontext()


class Swapped:
    """Sets attributes on entry and restores them on exit. A class, since it runs on every pass."""

    def __init__(self, owner: object, **values: object) -> None:
        self._owner = owner
        self._values = values

    def __enter__(self) -> None:
        owner, values = self._owner, self._values
        for name, value in values.items():
            values[name] = getattr(owner, name)
            setattr(owner, name, value)

    def __exit__(self, *_: object) -> None:
        self.__enter__()


class InFront(Generic[Inner]):
    """Takes the place of `inner`. Upstream still finds here whatever else that has."""

    inner: Inner

    if not TYPE_CHECKING:  # mypy would take any name for one of those

        def __getattr__(self, name: str) -> object:
            return getattr(self.inner, name)


@contextlib.contextmanager
def shadowed(owner: object, **methods: object) -> Iterator[None]:
    """Unlike `Swapped`, leaves no bound method on the instance, which would be a reference cycle."""
    own = vars(owner)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(before)
