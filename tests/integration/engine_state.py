"""Looks inside an engine. Each function runs in the engine's process, through `engine.call`."""

import contextlib
import gc
import threading
import time
from unittest import mock

import tensorrt_llm_ext
from tests.harness import oracle
from tests.harness.requests import sampling_params


def executor_of(llm):
    """Upstream's `PyExecutor`. Under mpirun rank 0's runs in a thread of this process."""
    if executor := getattr(llm._executor, "engine", None):
        return executor
    found = (item for item in gc.get_objects() if type(item).__name__ == "PyExecutor")
    return next(executor for executor in found if executor.worker_started and not executor.is_shutdown)


@contextlib.contextmanager
def arriving_together(executor):
    """The loop finds all the requests that are submitted meanwhile at once."""
    waiting = executor.executor_request_queue
    inbox, held = waiting.request_queue, []
    with mock.patch.object(inbox, "put", held.append):
        yield
    # An idle executor wakes with one request, and takes more only while it waits for a full batch.
    with mock.patch.multiple(waiting, batch_wait_timeout_ms=1000, max_batch_size=len(held)):
        with inbox.not_empty:
            inbox.queue.extend(held)
            inbox.not_empty.notify()
        while not inbox.empty():
            time.sleep(0.001)


def count_of(llm, event):
    return tensorrt_llm_ext.counters(llm)[event]


@contextlib.contextmanager
def counting(host, engine, event, is_expected):
    """Asserts `is_expected` of the events within. A fork has no counters."""
    if host == "fork":
        yield
        return
    before = engine.call(count_of, event)
    yield
    assert is_expected(engine.call(count_of, event) - before)


def held(llm):
    """What requests hold on an engine that has gone idle. Each value should be 0."""
    if type(llm).__module__.startswith("tensorrt_llm_ext"):
        cache, scheduler = llm._engine.cache, llm._engine.scheduler
        return {"cells": cache.capacity - cache.free, "jobs": len(scheduler.running) + len(scheduler.waiting)}
    executor = executor_of(llm)
    for _ in range(40):  # an answer is sent just before its resources are freed
        if not any((found := held_by(executor)).values()):
            break
        time.sleep(0.05)
    return found


def loop_error(llm, requests):
    """What ends the event loop."""
    errors, hook = [], threading.excepthook
    threading.excepthook = lambda failure: errors.append(str(failure.exc_value))
    executor = executor_of(llm)
    for request in requests:
        llm.generate_async(request.prompt, sampling_params(llm, **request.fields))
    executor.worker_thread.join(60)
    threading.excepthook = hook
    return errors


def assert_idle(engine):
    found = engine.call(held)
    assert not any(found.values()), found


def assert_served(engine, requests, model="llama"):
    oracle.assert_matches(model, requests, engine.generate(requests))
    assert_idle(engine)


def held_by(executor):
    engine, managers = executor.model_engine, executor.resource_manager.resource_managers.values()
    slots = next(manager.slot_manager for manager in managers if hasattr(manager, "slot_manager"))
    padding = engine.cuda_graph_runner.padding_dummy_request is not None
    stats = executor.kv_cache_manager.get_kv_cache_stats()
    return {
        "blocks": stats.used_num_blocks - padding * len(stats.num_free_blocks_per_window_size),
        "slots": len(slots.slot_mapping),
        "requests": len(executor.active_requests) + len(executor.waiting_queue),
    }
