"""Where a cache frees its pools, whatever views of them are left."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .hooks import Hook, tell, wraps
from .source import CACHE, Site

if TYPE_CHECKING:
    from .engine import Cache
    from .state import EngineState

#: Just before that, with the state that `holds_views` was given.
FREEING: Hook[Callable[[EngineState], None]] = Hook()


def holds_views(state: EngineState, cache: Cache) -> None:
    vars(cache)["ext"] = state


@wraps(Site(f"{CACHE}.shutdown", mentions=("release_pools",)), FREEING)
def _free(free: Callable[..., None], cache: Cache, *args: object, **kwargs: object) -> None:
    if (state := vars(cache).pop("ext", None)) is not None:
        tell(FREEING, state)
    free(*args, **kwargs)
