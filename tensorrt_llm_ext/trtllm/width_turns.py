"""Lets one generation width through to the micro-batch scheduler at a time."""

from __future__ import annotations

from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState

from ..scheduling.rotation import WidthRotation
from .requests import has_beams, rows_of


class RotatingScheduler:
    """Stands between the capacity and micro-batch stages, so that waiting requests keep their cache."""

    def __init__(self, micro_batch_scheduler: Any) -> None:
        self._inner = micro_batch_scheduler
        self._rotation = WidthRotation()

    def schedule(self, active_requests: list[LlmRequest], inflight_request_ids: Any) -> Any:
        if not any(map(has_beams, active_requests)):  # plain traffic pays for no more than this
            scheduled = self._inner.schedule(active_requests, inflight_request_ids)
            if any(scheduled):
                self._rotation.choose((1,))
            return scheduled
        ready: list[int] = []
        widths: list[int | None] = []  # None for a request that may join any pass
        for request in active_requests:
            width, state = rows_of(request), request.state
            generates = state == LlmRequestState.GENERATION_IN_PROGRESS
            widths.append(width if generates else None)
            # A plain prompt claims a turn too, or a wide pass that fills the token budget would keep it out.
            claims_turn = generates or (width == 1 and state == LlmRequestState.CONTEXT_INIT)
            if claims_turn and request.py_request_id not in inflight_request_ids:
                ready.append(width)
        if ready:
            chosen = self._rotation.choose(ready)
            active_requests = [
                request
                for request, width in zip(active_requests, widths, strict=True)
                if width in (None, chosen)
            ]
        return self._inner.schedule(active_requests, inflight_request_ids)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)
