"""Answers a request that the rpc orchestrator's worker refuses. Its client never reads the call's result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tensorrt_llm.executor.utils import ErrorResponse, RequestError


@contextlib.contextmanager
def answered(worker: Any, request: Any) -> Iterator[None]:
    """Round the worker's `submit`."""
    try:
        yield
    except RequestError as error:
        if hasattr(worker, "_response_queue"):  # the default worker lacks it, and answers by itself
            worker._results.pop(request.id, None)
            worker._response_queue.put([ErrorResponse(request.id, str(error), request.id)])
        raise
