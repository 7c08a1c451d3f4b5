"""Reads a beam request's settings in the worker, before the native request drops most of them."""

from __future__ import annotations

from typing import Any

from tensorrt_llm.executor.utils import RequestError

from ..beams.options import beam_width, check_width, search_options
from ..telemetry import counts
from . import envelope


def with_search_options(request: Any, max_beam_width: int) -> Any:
    """The `GenerationRequest` to enqueue in place of `request`. Raises `RequestError` for a bad one."""
    params = request.sampling_params
    if not params.use_beam_search:
        return request
    try:
        width = beam_width(params)
        if width == 1:
            return request
        check_width(width, max_beam_width)
        options = search_options(params)
    except (TypeError, ValueError) as error:
        counts["refusals"] += 1
        raise RequestError(str(error)) from error
    # Given a width per step, the scheduler would budget for that, while the pass runs the full width.
    return envelope.enclose(request, options, best_of=width, beam_width_array=None)
