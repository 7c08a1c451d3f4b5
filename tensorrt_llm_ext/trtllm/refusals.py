"""Turns a bad request's exception into the one that ends that request alone."""

import contextlib
from collections.abc import Iterator

from tensorrt_llm.executor.utils import RequestError

from ..telemetry import counts


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Any other exception in a worker would shut the engine down."""
    try:
        yield
    except Exception as error:
        counts["refusals"] += 1
        raise RequestError(str(error)) from error
