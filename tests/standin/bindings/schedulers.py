"""The two native schedulers, after batch_manager/capacityScheduler.cpp and microBatchScheduler.cpp."""

from ..errors import check
from .executor import CapacitySchedulerPolicy, ContextChunkingPolicy
from .runtime import LlmRequestState as State
from .values import struct_of

ContextChunkingConfig = struct_of("ContextChunkingConfig", "chunking_policy chunk_unit_size")


class ReqIdsSet:
    def __init__(self):
        self._ids = set()

    def insert(self, request_id):
        self._ids.add(request_id)

    def erase(self, request_id):
        self._ids.discard(request_id)

    def clear(self):
        self._ids.clear()

    def size(self):
        return len(self._ids)

    __len__ = size

    def __contains__(self, request_id):
        return request_id in self._ids

    def __iter__(self):
        return iter(self._ids)


class _PendingBlocks:
    """Holds a prompt back for a step when an earlier one is about to compute its next block."""

    def __init__(self, requests, cache):
        self._cache = cache
        self._enabled = cache.enable_block_reuse and not cache.is_variable_window
        started = [
            r for r in requests if self._enabled and r.is_context_init_state and not r.is_first_context_chunk
        ]
        self._blocks = set(map(self._next_block, started))

    def _next_block(self, request):
        return self._cache._find_new_context_block(request.get_tokens(0), request)

    def beneficial_to_skip(self, request):
        if not (self._enabled and request.is_context_init_state and request.is_first_context_chunk):
            return False
        block = self._next_block(request)
        if block is not None and block in self._blocks:
            return True
        self._blocks.add(block)
        return False


class CapacityScheduler:
    def __init__(
        self,
        max_num_requests,
        capacity_scheduler_policy,
        has_kv_cache_manager,
        two_step_lookahead=False,
        no_schedule_until_state=State.CONTEXT_INIT,
        no_schedule_after_state=State.GENERATION_COMPLETE,
    ):
        self._limit, self._policy = max_num_requests, capacity_scheduler_policy
        self._has_cache, self._two_steps = has_kv_cache_manager, two_step_lookahead
        self._states = range(no_schedule_until_state.value, no_schedule_after_state.value)

    def __call__(
        self, active_requests, kv_cache_manager=None, peft_cache_manager=None, cross_kv_cache_manager=None
    ):
        """Returns the requests that fit, those of disaggregated serving, and those to pause."""
        requests = [request for request in active_requests if request.state._value_ in self._states]
        if not self._has_cache:
            return requests[: self._limit], [], []
        if self._policy is CapacitySchedulerPolicy.MAX_UTILIZATION:
            return self._max_utilization(requests, kv_cache_manager)
        return self._no_evict(requests, kv_cache_manager), [], []

    def _no_evict(self, requests, cache):
        free = cache.get_kv_cache_stats().num_free_blocks_per_window_size
        static = self._policy is CapacitySchedulerPolicy.STATIC_BATCH
        pending, scheduled, waiting = _PendingBlocks(requests, cache), [], []

        def schedule(request):
            scheduled.append(request)
            for window in free:
                free[window] -= cache.get_remaining_blocks_to_completion(request, window)

        for request in requests:
            if len(scheduled) >= self._limit:
                break
            (schedule if request.is_generation_in_progress_state else waiting.append)(request)
        for request in [] if static and scheduled else waiting:
            if not static and pending.beneficial_to_skip(request):
                continue
            fits = all(cache.get_remaining_blocks_to_completion(request, w) <= free[w] for w in free)
            if len(scheduled) >= self._limit or not fits:
                break  # everything behind it waits too
            schedule(request)
        return scheduled

    def _max_utilization(self, requests, cache):
        cache.start_scheduling()
        claimed = dict.fromkeys(cache.get_kv_cache_stats().num_free_blocks_per_window_size, 0)
        pending, scheduled, paused = _PendingBlocks(requests, cache), [], []
        while requests:
            request = requests[0]
            if pending.beneficial_to_skip(request):
                del requests[0]
                continue
            needed = {
                w: claimed[w] + cache.get_needed_blocks_one_step(request, self._two_steps, w) for w in claimed
            }
            if len(scheduled) < self._limit and all(
                cache._scheduling_has_free_blocks(needed[w], w) for w in needed
            ):
                claimed = needed
                scheduled.append(requests.pop(0))
                continue
            started = [
                i
                for i, r in enumerate(requests)
                if not (r.is_context_init_state and r.is_first_context_chunk)
            ]
            if not started:
                break
            paused.append(requests[started[-1]])
            cache.scheduling_remove_sequence(paused[-1].request_id)
            del requests[started[-1] :]
        return scheduled, [], paused


class MicroBatchScheduler:
    def __init__(
        self,
        ctx_chunk_config=None,
        max_context_length=None,
        no_schedule_until_state=State.CONTEXT_INIT,
        no_schedule_after_state=State.GENERATION_TO_COMPLETE,
    ):
        self._chunking = ctx_chunk_config
        self._max_context = float("inf") if max_context_length is None else max_context_length
        self._states = range(no_schedule_until_state.value, no_schedule_after_state.value)

    def __call__(self, active_requests, inflight_req_ids, max_batch_size_runtime, max_num_tokens_runtime):
        budget = float("inf") if max_num_tokens_runtime is None else max_num_tokens_runtime
        contexts, generations, width, in_flight = [], [], None, set(inflight_req_ids)
        for request in active_requests:
            if request.state._value_ not in self._states or request.request_id in in_flight:
                continue
            if not request.is_context_init_state:
                beams = request.get_beam_width_by_iter()
                if (tokens := beams + request.num_draft_tokens) > budget:
                    break
                width = width or beams
                if beams != width:
                    continue
                budget -= tokens
                generations.append(request)
            elif self._chunking is None:
                tokens = request.get_num_tokens(0) + request.num_draft_tokens
                check(
                    tokens <= self._max_context,
                    f"{tokens} context tokens exceed the limit {self._max_context}",
                )
                if tokens > budget:
                    break
                budget -= tokens
                contexts.append(request)
            else:
                request.context_chunk_size = request.context_remaining_length
                contexts.append(request)
            if len(contexts) + len(generations) >= max_batch_size_runtime:
                break
        sizes = [request.context_chunk_size for request in contexts] if self._chunking else []
        if sum(sizes) <= budget and max(sizes, default=0) <= self._max_context:
            return _sorted(contexts), _sorted(generations)
        self._cut_into_chunks(contexts, budget)
        unfinished, finishing = _partitioned([request for request in contexts if request.context_chunk_size])
        return _sorted(unfinished) + _sorted(finishing), _sorted(generations)

    def _cut_into_chunks(self, requests, budget):
        unit = self._chunking.chunk_unit_size
        if self._chunking.chunking_policy is ContextChunkingPolicy.FIRST_COME_FIRST_SERVED:
            for request in requests:
                size = min(request.context_remaining_length, budget, self._max_context)
                request.context_chunk_size = (
                    size if size == request.context_remaining_length else size - size % unit
                )
                budget -= request.context_chunk_size
            return
        for request in requests:
            request.context_chunk_size = 0
        before = None
        while budget != before and budget > 0:
            before = budget
            for request in requests:
                size = min(request.context_chunk_size + unit, request.context_remaining_length)
                if size - request.context_chunk_size <= budget and size <= self._max_context:
                    budget -= size - request.context_chunk_size
                    request.context_chunk_size = size


def _partitioned(requests):
    """Unfinished chunks, then last chunks, in the order in which `std::partition` leaves them."""
    cut = sum(not request.is_last_context_chunk for request in requests)
    early = [i for i in range(cut) if requests[i].is_last_context_chunk]
    late = [i for i in range(cut, len(requests)) if not requests[i].is_last_context_chunk]
    for i, j in zip(early, reversed(late), strict=True):
        requests[i], requests[j] = requests[j], requests[i]
    return requests[:cut], requests[cut:]


def _sorted(requests):
    """The native sort by LoRA id, in which no adapter comes first."""
    return sorted(_shuffled(requests), key=lambda r: -1 if (task := r.lora_task_id) is None else task)


def _shuffled(requests):
    """What libstdc++'s unstable sort does to more than 16 equals."""
    if len(requests) <= 16:
        return requests
    items, middle = list(requests), len(requests) // 2
    items[0], items[middle] = items[middle], items[0]
    items[1:] = items[:0:-1]
    cut = 1 + (len(items) - 1) // 2
    return _shuffled(items[:cut]) + _shuffled(items[cut:])
