"""Shows upstream's code other values for the length of a call."""

from typing import Any


class Swapped:
    """Sets attributes on entry and restores them on exit. A class, since it runs on every pass."""

    def __init__(self, owner: Any, **values: Any) -> None:
        self._owner = owner
        self._values = values

    def __enter__(self) -> None:
        self._exchange()

    def __exit__(self, *_: object) -> None:
        self._exchange()

    def _exchange(self) -> None:
        owner, values = self._owner, self._values
        for name, value in values.items():
            values[name] = getattr(owner, name)
            setattr(owner, name, value)
