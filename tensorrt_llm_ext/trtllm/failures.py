"""Answers the requests that the sampler has failed, and no others."""

from __future__ import annotations

from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState

from ..telemetry import counts
from ..versions import adapters
from .requests import family_id


def answer_failed(executor: Any, failed: list[tuple[LlmRequest, str]]) -> None:
    """Empties `failed`, sending one error for each."""
    while failed:
        end_with_error(executor, *failed.pop(0))


def end_with_error(executor: Any, request: LlmRequest, message: str) -> None:
    """Ends an active request with all its sampled siblings (`n` above 1), unless it has ended already."""
    family = [other for other in executor.active_requests if family_id(other) == family_id(request)]
    if not family:
        return
    counts["failed_requests"] += 1
    # The client forgets a request at its first error, and a second response would end its reader thread.
    for sibling in family[1:]:
        sibling.state = LlmRequestState.GENERATION_COMPLETE
        executor.active_requests.remove(sibling)
        executor._terminate_request(sibling)
    adapters.answer_with_error(executor, family[:1], message)
