"""Turns a bad request's exception into the one that ends that request alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tensorrt_llm.executor.utils import RequestError

from ..telemetry import counts


@contextlib.contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """By default for every kind of exception, since any other in a worker would shut the engine down."""
    caught = kinds or (Exception,)
    try:
        yield
    except caught as error:
        counts["refusals"] += 1
        raise RequestError(str(error)) from error


@contextlib.contextmanager
def forgotten_if_refused(worker: Any, request: Any) -> Iterator[None]:
    """Round the worker's `submit`, which would keep a refused request's result, and so its prompt."""
    try:
        yield
    except RequestError:
        if worker.result_queue is None and worker.postproc_queues is None:  # else sending the error drops it
            worker._results.pop(request.id, None)
        raise
