"""Records every step on every rank of a running engine."""

import gc
import pickle
import time
from dataclasses import dataclass

from tests.harness import ranks

_steps = []


@dataclass
class Step:
    #: The widths of the pass's generation requests.
    widths: list[int]
    #: By request id: whether it is finished, each beam's tokens, and its rows of the table of ancestors.
    requests: dict
    #: The ids of requests that were generating and were left out.
    left_out: set
    message_bytes: int


def watched(llm, function, *args):
    """For `Engine.call`: the value of `function(llm, *args)`, and each rank's steps meanwhile."""
    ranks.on_every_rank(_start)
    try:
        value = function(llm, *args)
    finally:
        steps = ranks.on_every_rank(_stop)
    return value, steps


def assert_ranks_agree(steps):
    def shared(step):
        return step.widths, step.requests, step.left_out

    for rank, own in enumerate(steps):
        assert len(own) == len(steps[-1]) > 0, f"rank {rank}"
        for number, (step, last_ranks) in enumerate(zip(own, steps[-1], strict=True)):
            assert shared(step) == shared(last_ranks), f"rank {rank}, step {number}"


def free_blocks():
    return _idle_executor().kv_cache_manager.get_num_free_blocks()


def _idle_executor():
    from tensorrt_llm._torch.pyexecutor.py_executor import PyExecutor

    (executor,) = (item for item in gc.get_objects() if type(item) is PyExecutor and not item.is_shutdown)
    limit = time.monotonic() + 30
    while executor.active_requests:
        assert time.monotonic() < limit, f"{len(executor.active_requests)} requests never ended"
        time.sleep(0.05)
    time.sleep(0.1)  # a request leaves the list just before it frees its blocks
    return executor


def _start():
    executor = _idle_executor()
    sampler = executor.sampler
    _steps.clear()

    def update_requests(state, *args):
        state.sampler_event.synchronize()
        message = pickle.dumps(state.host)
        batch = state.scheduled_requests
        # The pipeline keeps the last pass of an aborted request until other work arrives.
        stale = all(request.is_finished for request in batch.generation_requests + batch.context_requests)
        type(sampler).update_requests(sampler, state, *args)
        if stale:
            return
        widths = [request.sampling_config.beam_width for request in batch.generation_requests]
        requests = {request.py_request_id: _describe(request, sampler) for request in batch.all_requests()}
        generating = {other.py_request_id for other in executor.active_requests if other.py_decoding_iter}
        _steps.append(Step(widths, requests, generating - set(requests), len(message)))

    sampler.update_requests = update_requests


def _stop():
    del _idle_executor().sampler.update_requests
    return list(_steps)


def _describe(request, sampler):
    width, search = request.sampling_config.beam_width, request.ext.search
    if search is None or request.is_finished or not search.trellis.steps:
        return request.is_finished, [request.get_tokens(beam) for beam in range(width)], None
    table = sampler.get_cache_indirection()[request.py_seq_slot, :width].tolist()
    return False, search.trellis.histories().tolist(), table
