"""Lets an engine with a wide `max_beam_width` start on a small cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from .swap import Swapped

_has_rows = ContextVar("has_rows", default=False)


@contextlib.contextmanager
def creating_cache(creator: Any) -> Iterator[None]:
    """Round the construction of a `KvCacheCreator`'s cache."""
    token = _has_rows.set(hasattr(creator._model_engine, "has_rows"))
    try:
        yield
    finally:
        _has_rows.reset(token)


def width_for_window(max_beam_width: int) -> int:
    """The width for which the longest sequence must fit. Admission counts a wider one's blocks itself."""
    return 1 if _has_rows.get() else max_beam_width


def estimating_by_rows(creator: Any) -> contextlib.AbstractContextManager[None]:
    """Round the making of the requests that measure memory. Their cache has a block for each row already."""
    has_rows = hasattr(creator._model_engine, "has_rows")
    return Swapped(creator, _max_beam_width=1) if has_rows else contextlib.nullcontext()
