"""Questions that several modules ask of a request or a batch."""

from __future__ import annotations

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest


def has_beams(request: LlmRequest) -> bool:
    return hasattr(request, "py_search")


def is_plain(request: LlmRequest) -> bool:
    return not hasattr(request, "py_search")


def rows_of(request: LlmRequest) -> int:
    """Its width. Quicker than asking the native request."""
    search = getattr(request, "py_search", None)
    return search.options.width if search else 1


def family_id(request: LlmRequest) -> int:
    """The id that the samples of one request (`n` above 1) share."""
    return request.parent_request_id if request.is_child else request.py_request_id
