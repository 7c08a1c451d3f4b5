"""The executor's interfaces that changed shape between 1.3.0rc3 and August 2026, behind one face each."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any


def new_sample_state(kind: type, batch: Any, **fields: Any) -> Any:
    if "scheduled_requests" in kind.__dataclass_fields__:  # type: ignore[attr-defined]
        return kind(scheduled_requests=batch, **fields)
    return kind(requests=batch.context_requests_last_chunk + batch.generation_requests, **fields)


def sampled_requests(state: Any) -> list[Any]:
    """The requests of a sample state. Unfinished context chunks may be among them, or not."""
    batch = getattr(state, "scheduled_requests", None)
    return state.requests if batch is None else batch.all_requests()


def part_of_state(state: Any, keep: Callable[[Any], bool], host: Any) -> Any:
    """A sample state of the same class for some of the requests, in their order."""
    batch = getattr(state, "scheduled_requests", None)
    if batch is None:
        return type(state)(requests=list(filter(keep, state.requests)), host=host)
    return type(state)(scheduled_requests=part_of_batch(batch, keep), host=host)


def part_of_batch(batch: Any, keep: Callable[[Any], bool]) -> Any:
    return _fill(type(batch)(), batch, keep)


def keep_in_batch(batch: Any, keep: Callable[[Any], bool]) -> None:
    _fill(batch, batch, keep)


def _fill(part: Any, batch: Any, keep: Callable[[Any], bool]) -> Any:
    part.generation_requests = list(filter(keep, batch.generation_requests))
    if hasattr(batch, "context_requests_chunking"):
        part.context_requests_chunking = list(filter(keep, batch.context_requests_chunking))
        part.context_requests_last_chunk = list(filter(keep, batch.context_requests_last_chunk))
    else:
        part.context_requests = list(filter(keep, batch.context_requests))
    return part


def requests_under_way(executor: Any) -> list[Any]:
    """The requests whose newest tokens the overlap scheduler has yet to bring to the host."""
    previous = executor.previous_batch
    if previous is None or hasattr(previous, "microbatch_id"):  # a pipeline keeps one for its ring
        return []
    requests = getattr(previous, "all_requests", None)
    return previous.scheduled_requests.all_requests() if requests is None else requests


def answer_with_error(executor: Any, requests: list[Any], message: str) -> None:
    # Where there is an error budget, requests' own faults would use it up and shut the engine down.
    budgeted = "charge_budget" in inspect.signature(executor._handle_errors).parameters
    executor._handle_errors(message, requests=requests, **({"charge_budget": False} if budgeted else {}))


def padding_fields(runner: Any, request: Any) -> dict[str, Any]:
    """The graph runner's attributes that make it pad with `request`, which may be None."""
    if hasattr(runner, "padding_dummy_requests"):  # by draft length
        return {"padding_dummy_requests": {} if request is None else {0: request}}
    return {"padding_dummy_request": request}


def context_run_eagerly(engine: Any, batch: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps a pass with context requests out of CUDA graphs, which later take chunks of one token."""
    later = hasattr(batch, "context_requests_chunking")
    return engine.no_cuda_graph() if later else contextlib.nullcontext()


def shows_beams_first(engine: Any) -> bool:
    """Whether upstream gives a callable processor [beams, 1, vocab] rather than [1, beams, vocab]."""
    return hasattr(engine, "_apply_logits_processors")


@functools.cache
def allreduce_helpers() -> Any:
    """The module of the `CustomAllReduceHelper` that `AllReduce` uses, which left the `plugin` package."""
    ops = importlib.import_module("tensorrt_llm._torch.distributed.ops")
    return inspect.getmodule(ops.CustomAllReduceHelper)
