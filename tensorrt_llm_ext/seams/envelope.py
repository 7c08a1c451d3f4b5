"""Carries a request's extra settings from the worker that receives it to every rank.

Upstream broadcasts a fixed list of Python attributes and drops any other. Its logits processors are on that
list, so our objects travel among them, and each rank takes them out again when it admits the request.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, TypeVar

from .source import PYEXECUTOR, Site

if TYPE_CHECKING:
    from .api import Submission
    from .engine import Request

NEEDS = (
    Site(
        f"{PYEXECUTOR}.request_utils:RequestBroadcaster._collect_py_objects",
        mentions=("py_logits_post_processors",),
    ),
)

Item = TypeVar("Item")


def changed(request: Submission, **changes: object) -> Submission:
    """A copy, with `changes` made to its params. The caller's own stay as they are, for its result."""
    request = copy.copy(request)
    params = request.sampling_params = copy.copy(request.sampling_params)
    for name, value in changes.items():
        setattr(params, name, value)
    return request


def enclose(request: Submission, item: object, **changes: object) -> Submission:
    """As `changed`, and the copy carries `item`."""
    request = changed(request, **changes)
    params = request.sampling_params
    carried = params.logits_processor or []
    params.logits_processor = [*(carried if isinstance(carried, list) else [carried]), item]
    return request


def take(request: Request, kind: type[Item]) -> Item | None:
    """Removes the item of that type, and returns it."""
    carried = request.py_logits_post_processors or []
    item = next((item for item in carried if isinstance(item, kind)), None)
    if item is not None:
        request.py_logits_post_processors = [other for other in carried if other is not item] or None
    return item
