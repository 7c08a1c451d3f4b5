"""Starts the overlay in the processes that upstream runs its executor in."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from . import installer

_PREFIX = "TLLM_EXT_"


class OverlaidTask:
    """A task for an MPI session. Unpickling it imports the overlay, and calling it configures it.

    MPI hands its workers the environment as it was when MPI started, so our settings travel here.
    """

    def __init__(self, task: Callable[..., Any]) -> None:
        self._task = task
        self._settings = _settings()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _settings() != self._settings:
            for name in _settings():
                del os.environ[name]
            os.environ.update(self._settings)
            installer.uninstall()
        installer.install()
        return self._task(*args, **kwargs)


def _settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_PREFIX)}
