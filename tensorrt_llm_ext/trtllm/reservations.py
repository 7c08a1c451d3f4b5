"""Makes sure that a request which has started finds every cache block that it will ask for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState

from ..scheduling.admission import Pool
from .requests import has_beams


class ReservingScheduler:
    """Stands before the capacity scheduler, and holds back the prompts for which there is no room yet.

    That scheduler counts too few blocks for some beam requests, and under `MAX_UTILIZATION` it pauses
    requests, which a search can't survive. So from a beam request's turn to its end, a request starts only
    if every one that has started can finish. Without beams, that scheduler alone decides.
    """

    def __init__(self, capacity_scheduler: Any, cache: Any, pools: Sequence[Pool]) -> None:
        self._inner, self._cache, self._pools = capacity_scheduler, cache, pools

    def schedule_request(self, active_requests: list[LlmRequest]) -> Any:
        if any(map(has_beams, active_requests)) and (waiting := list(filter(waits, active_requests))):
            started = [request for request in active_requests if not waits(request)]
            held_back = {request.py_request_id for request in waiting[self._starters(started, waiting) :]}
            active_requests = [
                request for request in active_requests if request.py_request_id not in held_back
            ]
        return self._inner.schedule_request(active_requests)

    def _starters(self, started: list[LlmRequest], waiting: list[LlmRequest]) -> int:
        """How many of the waiting requests, in order, may start."""
        spare = unpromised_blocks(self._cache, self._pools, started)
        strict = any(map(has_beams, started))
        for index, request in enumerate(waiting):
            strict = strict or has_beams(request)
            spare = [
                count - blocks_needed(request, pool) for count, pool in zip(spare, self._pools, strict=True)
            ]
            if strict and min(spare) < 0:
                return index
        return len(waiting)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def waits(request: LlmRequest) -> bool:
    return request.state == LlmRequestState.CONTEXT_INIT and request.is_first_context_chunk


def blocks_needed(request: LlmRequest, pool: Pool) -> int:
    return pool.blocks_needed(request.prompt_len, request.max_new_tokens, request.sampling_config.beam_width)


def unpromised_blocks(cache: Any, pools: Sequence[Pool], started: list[LlmRequest]) -> list[int]:
    """Per pool, the free blocks less those that the started requests have yet to take."""
    free = cache.impl.get_kv_cache_stats().num_free_blocks_per_window_size
    remaining = cache.impl.get_remaining_blocks_to_completion
    return [
        free[pool.window] - sum(max(0, remaining(request, pool.window)) for request in started)
        for pool in pools
    ]
