"""Makes sure that a request which has started finds every cache block that it will ask for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState

from ..scheduling.admission import Pool
from ..versions import adapters
from .width_passes import add_padding_request


class ReservingScheduler:
    """Stands before the capacity scheduler, and holds back the prompts for which there is no room yet.

    That scheduler counts too few blocks for some beam requests, and under `MAX_UTILIZATION` it pauses
    requests, which a search can't survive. So from a beam request's turn to its end, a request starts only
    if every one that has started can finish. Without beams, that scheduler alone decides.
    """

    def __init__(self, capacity_scheduler: Any, cache: Any, pools: Sequence[Pool]) -> None:
        self._inner, self._cache, self._pools = capacity_scheduler, cache, pools

    def schedule_request(self, active_requests: list[LlmRequest]) -> Any:
        waiting = [request for request in active_requests if _waits(request)]
        if waiting and any(map(_has_beams, active_requests)):
            started = [request for request in active_requests if not _waits(request)]
            held_back = {request.py_request_id for request in waiting[self._starters(started, waiting) :]}
            active_requests = [
                request for request in active_requests if request.py_request_id not in held_back
            ]
        return self._inner.schedule_request(active_requests)

    def _starters(self, started: list[LlmRequest], waiting: list[LlmRequest]) -> int:
        """How many of the waiting requests, in order, may start."""
        spare = _unpromised_blocks(self._cache, self._pools, started)
        strict = any(map(_has_beams, started))
        for index, request in enumerate(waiting):
            strict = strict or _has_beams(request)
            spare = [count - _needed(request, pool) for count, pool in zip(spare, self._pools, strict=True)]
            if strict and min(spare) < 0:
                return index
        return len(waiting)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class PaddingLoan:
    """Lends the blocks of the graphs' padding requests to a request that needs nearly the whole cache."""

    def __init__(self, engine: Any, cache: Any, pools: Sequence[Pool]) -> None:
        self._engine, self._cache, self._pools = engine, cache, pools
        passes = getattr(engine, "width_passes", None)
        self._requests: dict[int, LlmRequest] = passes.padding_requests if passes else {}
        self._widths = list(self._requests) if passes else [1]
        if not passes:  # made on first use, it could take a block that is promised to another request
            self._hold()

    def update(self, new_requests: list[LlmRequest], active_requests: list[LlmRequest]) -> None:
        """Call when requests have been activated, which all ranks do alike, and before scheduling."""
        if self._requests:
            if any(map(self._needs_loan, new_requests)):
                self._release()
        elif self._widths and not any(map(self._needs_loan, active_requests)):
            started = [request for request in active_requests if not _waits(request)]
            if min(_unpromised_blocks(self._cache, self._pools, started)) >= sum(self._widths):
                self._hold()

    def _needs_loan(self, request: LlmRequest) -> bool:
        return any(_needed(request, pool) > pool.blocks - sum(self._widths) for pool in self._pools)

    def _hold(self) -> None:
        for width in self._widths:
            self._requests[width] = add_padding_request(self._engine, self._cache, width)
        self._tell_runner()

    def _release(self) -> None:
        while self._requests:
            self._cache.free_resources(self._requests.popitem()[1])
        self._tell_runner()

    def _tell_runner(self) -> None:
        if not hasattr(self._engine, "width_passes"):  # which tells it before each pass
            runner = self._engine.cuda_graph_runner
            vars(runner).update(adapters.padding_fields(runner, self._requests.get(1)))
            runner.padding_enabled = bool(self._requests)


def _waits(request: LlmRequest) -> bool:
    return request.state == LlmRequestState.CONTEXT_INIT and request.is_first_context_chunk


def _has_beams(request: LlmRequest) -> bool:
    return hasattr(request, "py_search")


def _needed(request: LlmRequest, pool: Pool) -> int:
    return pool.blocks_needed(request.prompt_len, request.max_new_tokens, request.sampling_config.beam_width)


def _unpromised_blocks(cache: Any, pools: Sequence[Pool], started: list[LlmRequest]) -> list[int]:
    """Per pool, the free blocks less those that the started requests have yet to take."""
    free = cache.impl.get_kv_cache_stats().num_free_blocks_per_window_size
    remaining = cache.impl.get_remaining_blocks_to_completion
    return [
        free[pool.window] - sum(max(0, remaining(request, pool.window)) for request in started)
        for pool in pools
    ]
