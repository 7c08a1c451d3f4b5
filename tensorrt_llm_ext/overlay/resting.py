"""Lets most of a step's wrappers hand their calls straight on while the process holds only ordinary requests.

Steps are often bound by the host, so each of our function calls would show in the speed of plain traffic.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from ..seams import forward, respond, sample, schedule
from ..seams.hooks import Wrapping
from ..seams.scopes import NOTHING, Scope

if TYPE_CHECKING:
    from ..seams.engine import Executor, Request

#: Their handlers have work only for a request that `_is_ordinary` denies on that very rank. So
#: `RESPONDING` is left out: only the last pipeline stage keeps processors, but all answer their failure.
_HOOKS = {
    *(schedule.LAUNCHING, forward.PREPARING_ATTENTION),
    *(sample.SAMPLING, sample.LOGITS_CALLS, sample.OUTPUTS_CALLS),
    respond.RESPONSE,
}

#: By id, the requests that keep those wrappers awake.
awake: dict[int, object] = {}


def may_rest(wrapping: Wrapping) -> bool:
    return bool(wrapping.hooks) and _HOOKS.issuperset(wrapping.hooks)


def watch_requests() -> None:
    """Call once the patches' own handlers are attached."""
    awake.clear()
    if not schedule.VALIDATED.handlers:  # nothing wraps validation, so no request would wake them
        awake[0] = None
        return
    schedule.VALIDATING.handlers = (
        _wake,
        *(each for each in schedule.VALIDATING.handlers if each is not _wake),
    )
    schedule.VALIDATED.handlers += (_rest_if_ordinary,)


def _wake(executor: Executor, request: Request) -> Scope:
    key = id(request)
    awake[key] = weakref.ref(request, lambda _: awake.pop(key, None))
    return NOTHING


def _rest_if_ordinary(executor: Executor, request: Request) -> None:
    if _is_ordinary(request):
        del awake[id(request)]


def _is_ordinary(request: Request) -> bool:
    """No patch keeps anything on it, and it asks for no logits or other outputs."""
    asks = request.py_return_context_logits or request.py_return_generation_logits
    return request.ext == type(request.ext)() and not (asks or request.py_additional_outputs)
