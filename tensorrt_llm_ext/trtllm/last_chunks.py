"""Keeps the pipeline loop's list of last context chunks true.

The loop makes that list, and later updates only the prompts on it. But block reuse comes in between, and can
move a prompt so far on that the chunk in this pass is its last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def listed(executor: Any, make_list: Callable[[], list[Any]]) -> list[Any]:
    """`make_list` marks the batch's requests as in flight, and returns those on their last chunk."""
    requests = make_list()
    executor.last_chunks = requests, make_list
    return requests


def list_again(executor: Any) -> None:
    """Call once the batch's resources are prepared. Does nothing without a pipeline."""
    if pending := vars(executor).pop("last_chunks", None):
        requests, make_list = pending
        requests[:] = make_list()
