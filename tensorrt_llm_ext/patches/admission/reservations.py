"""Makes sure that a request which has started finds every cache block that it will ask for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...scheduling.admission import Pool
from ...seams import names, schedule, shapes
from ...seams.requests import has_beams
from ...seams.scopes import InFront
from . import PATCH

if TYPE_CHECKING:
    from ...seams.engine import Cache, CapacityScheduler, Executor, Request


def reserve_blocks(executor: Executor, pools: Sequence[Pool]) -> None:
    engine, scheduler = executor.model_engine, executor.scheduler
    if executor.max_beam_width > 1:
        scheduler.capacity_scheduler = ReservingScheduler(scheduler.capacity_scheduler, executor, pools)
    executor.ext.keeps_padding = engine.cuda_graph_runner.enabled and engine._cuda_graph_padding_enabled
    if executor.ext.keeps_padding:  # made on first use, it could take a block that is promised to a request
        _hold_padding(executor)


class ReservingScheduler(InFront["CapacityScheduler"]):
    """Stands before the capacity scheduler, and holds back the prompts for which there is no room yet.

    That scheduler counts too few blocks for some beam requests, and under `MAX_UTILIZATION` it pauses
    requests, which a search can't survive. So from a beam request's turn to its end, a request starts only
    if every one that has started can finish. Without beams, that scheduler alone decides.
    """

    def __init__(self, inner: CapacityScheduler, executor: Executor, pools: Sequence[Pool]) -> None:
        self.inner, self._pools = inner, pools
        self._cache, self._searches = executor.kv_cache_manager, executor.ext.searches

    def schedule_request(self, active_requests: list[Request]) -> object:
        if self._searches and any(map(has_beams, active_requests)) and any(map(_waits, active_requests)):
            held_back = set(map(id, self._held_back(active_requests)))
            active_requests = [request for request in active_requests if id(request) not in held_back]
        return self.inner.schedule_request(active_requests)

    def _held_back(self, active_requests: list[Request]) -> list[Request]:
        """The waiting requests, from the first that may not start."""
        spare = _unpromised_blocks(self._cache, self._pools, active_requests)
        strict = any(has_beams(request) and not _waits(request) for request in active_requests)
        waiting = list(filter(_waits, active_requests))
        for index, request in enumerate(waiting):
            strict = strict or has_beams(request)
            spare = [
                count - _blocks_needed(request, pool) for count, pool in zip(spare, self._pools, strict=True)
            ]
            if strict and min(spare) < 0:
                return waiting[index:]
        return []


@PATCH.on(schedule.ACTIVATED)
def lend_padding(executor: Executor, new_requests: list[Request]) -> None:
    """Lends the blocks of the request that pads graphs to a request that needs the whole cache."""
    state = executor.ext
    if not (state.keeps_padding and state.capacity) or (state.padding is not None and not new_requests):
        return
    cache, pools, blocks = (
        executor.kv_cache_manager,
        state.capacity.pools,
        executor.model_engine.max_beam_width,
    )

    def needs_them(request: Request) -> bool:
        return any(_blocks_needed(request, pool) > pool.blocks - blocks for pool in pools)

    if state.padding is not None:
        if any(map(needs_them, new_requests)):
            cache.free_resources(state.padding)
            _pad_with(executor, None)
        return
    active = executor.active_requests
    if not any(map(needs_them, active)) and min(_unpromised_blocks(cache, pools, active)) >= blocks:
        _hold_padding(executor)


def _hold_padding(executor: Executor) -> None:
    (request,) = executor.kv_cache_manager.add_dummy_requests(
        [names.CUDA_GRAPH_DUMMY_REQUEST_ID - 1],  # a later version makes a request of its own at start-up
        is_gen=True,
        use_mrope=executor.model_engine.use_mrope,
        max_beam_width=executor.model_engine.max_beam_width,
    )
    request.is_cuda_graph_dummy = True
    _pad_with(executor, request)


def _pad_with(executor: Executor, request: Request | None) -> None:
    executor.ext.padding, runner = request, executor.model_engine.cuda_graph_runner
    shapes.pad_with(runner, executor.kv_cache_manager, request)
    runner.padding_enabled = request is not None


def _waits(request: Request) -> bool:
    return request.state == names.LlmRequestState.CONTEXT_INIT and request.is_first_context_chunk


def _blocks_needed(request: Request, pool: Pool) -> int:
    return pool.blocks_needed(request.prompt_len, request.max_new_tokens, request.ext.width)


def _unpromised_blocks(cache: Cache, pools: Sequence[Pool], active_requests: list[Request]) -> list[int]:
    """Per pool, the free blocks less those that the requests which have started are yet to take."""
    started = [request for request in active_requests if not _waits(request)]
    free = cache.impl.get_kv_cache_stats().num_free_blocks_per_window_size
    remaining = cache.impl.get_remaining_blocks_to_completion
    return [
        free[pool.window] - sum(max(0, remaining(request, pool.window)) for request in started)
        for pool in pools
    ]
