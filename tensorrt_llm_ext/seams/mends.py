"""Faults that upstream has fixed since 1.2, and that would cost a feature there.

Each is mended as part of one patch, wherever the source shows that it is still there.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import socket
import threading
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from . import names, schedule, serve, workers
from .hooks import Form, Wrapper, tell
from .scopes import NOTHING, InFront, Swapped
from .source import ENGINE, EXECUTOR, PYEXECUTOR, SAMPLER, UPSTREAM, Site, SourceTree

if TYPE_CHECKING:
    from fastapi import FastAPI, Request, Response

    from .api import ResponseFormat, Result, Worker
    from .engine import Batch

_PROXY, _SERVER, _PROTOCOL = (
    "executor.proxy:GenerationExecutorProxy",
    "serve.openai_server",
    "serve.openai_protocol",
)
_WORKER = "executor.worker:GenerationExecutorWorker"
_FORMAT = f"{_PROTOCOL}:_response_format_to_guided_decoding_params"

#: The patch, the marks that upstream's own fix has had, and ours.
MENDS: list[tuple[str, Sequence[Site], Form]] = []


def of(patch_name: str, tree: SourceTree) -> list[Form]:
    return [
        form
        for name, fixed, form in MENDS
        if name == patch_name and all(map(tree.has, form.has)) and not any(map(tree.has, fixed))
    ]


def _mend(
    patch_name: str, site: Site, *has: Site, unless: Sequence[Site] = ()
) -> Callable[[Wrapper], Wrapper]:
    """Declares the wrapper of `site`."""
    MENDS.append((patch_name, unless, form := Form([], (site, *has))))
    return form.wraps(site.target)


@_mend(
    "skipped_steps",
    Site(
        f"{EXECUTOR}._prepare_and_schedule_batch", mentions=("_schedule", "drafter", "kv_cache_transceiver")
    ),
    Site(f"{EXECUTOR}._pause_requests", mentions=("pause", "_terminate_request")),
    Site(f"{EXECUTOR}._executor_loop_overlap", mentions=("_update_requests", "_process_previous_batch")),
    unless=[Site(f"{EXECUTOR}._executor_loop_overlap", mentions=("_terminate_requests",))],
)
def _finish_pass_before_pausing(
    prepare: Callable[[], tuple[Batch | None, object]], executor: Any
) -> tuple[Batch | None, object]:
    """Under overlap, a request would be paused before its newest token came, and resume without it."""
    batch, statistics = prepare()
    if batch is None or not getattr(batch, "paused_requests", None) or executor.previous_batch is None:
        return batch, statistics
    if executor.drafter or executor.enable_attention_dp or executor.kv_cache_transceiver:
        return batch, statistics  # these end a pass in their own ways
    tell(schedule.SCHEDULED, executor, type(batch)())  # every request sits out a pass
    executor._update_requests(executor.previous_batch.sample_state)
    executor._process_previous_batch()
    executor.previous_batch = None
    return executor._schedule()[0], statistics


@_mend(
    "mixed_widths",
    Site(
        f"{PYEXECUTOR}.cuda_graph_runner:CUDAGraphRunner.maybe_get_cuda_graph",
        ("batch",),
        ("can_run_cuda_graph", "_get_engine"),
    ),
    unless=[Site(f"{ENGINE}.__init__", mentions=("cuda_graph_lora_manager",))],
)
def _no_graph_for_adapters(
    find: Callable[..., object], runner: Any, batch: Any, *args: object, **kwargs: object
) -> object:
    """Its graphs are captured without LoRA, so every token after the first would ignore the adapter."""
    may_have_one = runner._get_engine().lora_model_config is not None
    if may_have_one and any(
        request.py_lora_task_layer_module_configs for request in batch.generation_requests
    ):
        (shown := InFront[object]()).inner = batch
        vars(shown)["can_run_cuda_graph"], batch = False, shown
    return find(batch, *args, **kwargs)


@_mend(
    "mixed_widths",
    Site(f"{EXECUTOR}.__init__", ("resource_manager", "scheduler", "model_engine"), ("warmup",)),
    Site(f"{ENGINE}.__init__", mentions=("_cuda_graph_batch_sizes", "pytorch_backend_config")),
)
def _capture_what_fits(
    init: Callable[..., None], _: object, resources: Any, *args: object, **kwargs: Any
) -> None:
    """Its warm-up starts with the largest graph, and captures none if the cache can't hold that one."""
    engine, scope = kwargs.get("model_engine"), NOTHING
    if engine is not None and getattr(engine, "ext", None) and engine.ext.has_rows:
        blocks = resources.get_resource_manager(engine.kv_cache_manager_key).get_num_free_blocks()
        sizes = [size for size in engine._cuda_graph_batch_sizes if size <= blocks]
        scope = Swapped(engine, _cuda_graph_batch_sizes=sizes)
    with scope:
        init(resources, *args, **kwargs)


# A plain request for log-probabilities ends the loop beside one that asks for none, and on several ranks.

_QUEUE = f"{PYEXECUTOR}.executor_request_queue:ExecutorRequestQueue"
_ON_REQUESTS = Site(f"{SAMPLER}:TorchSampler.handle_logprobs", mentions=("py_topk_logprobs_vals",))
_ON_HOST = Site(f"{SAMPLER}:SampleStateTensorsHostTorch.logprobs_state")


@_mend(
    "beam_sampler",
    Site(f"{_QUEUE}._broadcast_new_requests", ("new_requests", "py_request_objects")),
    Site(f"{_QUEUE}._collect_py_objects_from_requests", ("requests", "attribute_name")),
    unless=[Site(f"{_QUEUE}._handle_request_broadcasting", mentions=("py_num_logprobs",))],
)
def _broadcast_logprob_counts(
    broadcast: Callable[..., object], queue: Any, items: list[object], objects: tuple[object, ...] | None
) -> object:
    if objects is not None and (counts := queue._collect_py_objects_from_requests(items, "py_num_logprobs")):
        objects += (counts,)
    return broadcast(items, objects)


@_mend("beam_sampler", Site(f"{SAMPLER}:TorchSampler.sample_async"), _ON_REQUESTS, unless=[_ON_HOST])
def _send_logprobs(
    sample: Callable[..., Any], _: object, batch: Any, *args: object, **kwargs: object
) -> object:
    requests = batch.all_requests()
    asking = [request for request in requests if request.py_return_log_probs and request.py_num_logprobs]
    for request in requests if asking else ():
        request.py_num_logprobs = request.py_num_logprobs or 0
    state = sample(batch, *args, **kwargs)
    if asking:  # only `host` crosses the pipeline ring
        state.host.ext_logprobs = {
            each.py_request_id: (each.py_topk_logprobs_vals, each.py_topk_logprobs_indices) for each in asking
        }
    return state


@_mend(
    "beam_sampler",
    Site(f"{SAMPLER}:TorchSampler.update_requests", ("state",)),
    _ON_REQUESTS,
    unless=[_ON_HOST],
)
def _receive_logprobs(
    update: Callable[..., None], _: object, state: Any, *args: object, **kwargs: object
) -> None:
    sent = getattr(state.host, "ext_logprobs", {})
    for request in state.scheduled_requests.all_requests() if sent else ():
        if found := sent.get(request.py_request_id):
            request.py_topk_logprobs_vals, request.py_topk_logprobs_indices = found
    update(state, *args, **kwargs)


_SEQUENCE = Site(
    "executor.result:GenerationResultBase._handle_sequence",
    ("finish_reasons", "response_tensors", "sequence_index"),
    ("_done", "_last_logprobs_len"),
)


@_mend(
    "beam_sampler",
    _SEQUENCE,
    unless=[
        Site(_SEQUENCE.target, mentions=(mark,))
        for mark in ("use_trtllm_sampler", "_logprobs_reported_cumulatively")
    ],
)
def _with_all_logprobs(
    take: Callable[..., None], result: Any, reasons: Sequence[object], payload: Any, index: int, *args: object
) -> None:
    """It expects all of a stream's log-probabilities in each response."""
    scope = NOTHING
    if "ext_prompt" in getattr(payload, "__dict__", ()) and payload.log_probs is not None:
        whole = [*payload.log_probs]
        whole[index] = result._outputs[index].logprobs + whole[index]
        scope = Swapped(payload, log_probs=whole)
    with scope:
        _with_own_reason(take, result, reasons, payload, index, *args)  # a function has one wrapper


@_mend("beam_sampler", _SEQUENCE, unless=[Site(_SEQUENCE.target, mentions=("sequence_is_finished",))])
def _with_own_reason(
    take: Callable[..., None], result: Result, reasons: Sequence[object], *args: object
) -> None:
    """Of a request's samples, it gives a finish reason only to the last that ends."""
    goes_on = not reasons or reasons[0] in (names.FinishReason.NOT_FINISHED, names.FinishReason.CANCELLED)
    with NOTHING if goes_on or result.sampling_params.use_beam_search else Swapped(result, _done=True):
        take(reasons, *args)


# The server.


@_mend("whole_answers", Site(f"{_SERVER}:check_multiple_response"))
def _allow_several_choices(*_: object, **__: object) -> None:
    """It refuses every `n` above 1."""


@_mend(
    "dead_loop",
    Site(f"{_SERVER}:OpenAIServer.health"),
    unless=[Site(f"{_SERVER}:OpenAIServer.health", mentions=("_check_health",))],
)
def _health(health: Callable[[], Awaitable[Response]], server: Any) -> Awaitable[Response]:
    """It passes whatever has become of the engine."""

    async def checked() -> Response:
        response, front = await health(), server.llm._executor
        if front is None or front.is_shutdown():
            response.status_code = HTTPStatus.SERVICE_UNAVAILABLE
        return response

    return checked()


@_mend(
    "openai_server",
    Site(f"{_SERVER}:FastAPI"),
    Site(_FORMAT, mentions=("json", "schema")),
    unless=[Site(_FORMAT, mentions=("json_schema",))],
)
def _app_that_takes_schemas(make: Callable[..., FastAPI], _: None, **kwargs: object) -> FastAPI:
    """OpenAI's clients send `json_schema`, and it knows only `json`."""
    import fastapi

    async def translate(request: Request) -> None:
        with contextlib.suppress(Exception):  # the route meets the same fault, and reports it
            body = await request.json()  # the request keeps it, so the route validates this very object
            body["response_format"] = _as_json_format(**body["response_format"])

    translate.__annotations__["request"] = fastapi.Request  # which is how FastAPI knows what to pass
    (app := make(**kwargs)).router.dependencies.append(fastapi.Depends(translate))
    return app


def _as_json_format(**given: object) -> dict[str, object]:
    if given["type"] != "json_schema":
        return given
    read = importlib.import_module(f"{UPSTREAM}.{_PROTOCOL}").ResponseFormat(type="json")
    read = read.model_copy(update={"json_schema": given.pop("json_schema", None)})
    for change in serve.RESPONSE_FORMAT.handlers:
        read = change(read)
    return given | {"type": "json", "schema": read.json_schema}


@_mend("openai_server", Site(_FORMAT), unless=[Site(_FORMAT, ("response_format", "reasoning_parser"))])
def _read_format(
    read: Callable[..., object], _: None, response_format: ResponseFormat | None, parser: str | None = None
) -> object:
    """`serve.guide_of` names a reasoning parser, which it doesn't take."""
    return serve._read_format(read, None, response_format)


# Threads fill the queues of statistics and events, which the start-up check leaves unmade. Each takes its
# queue before it waits, so it must not start until the caller's first request has made that.


@_mend("self_check", Site(f"{_PROXY}._start_dispatch_threads", mentions=("dispatch_stats_thread",)))
def _start_late_threads(start: Callable[[], None], proxy: Any) -> None:
    start()
    if proxy._iter_stats_result:
        for thread in (proxy.dispatch_stats_thread, proxy.dispatch_kv_cache_events_thread):
            if thread.ident is None:
                with contextlib.suppress(RuntimeError):  # another caller has just started it
                    thread.start()


@_mend(
    "self_check",
    Site(f"{_WORKER}.start_thread", ("thread",)),
    Site(f"{_WORKER}.start", mentions=("dispatch_stats_thread", "await_response_thread")),
)
def _start_if_read(start: Callable[[threading.Thread], None], worker: Any, thread: threading.Thread) -> None:
    if worker._iter_stats_result or not worker._is_llm_executor or thread is worker.await_response_thread:
        start(thread)


# The proxy has no RPC client to ask its first rank for the counts with.


@_mend(
    "worker_startup",
    Site(f"{_PROXY}._setup_queues", mentions=("mp_stats_queue",)),
    Site(f"{_PROXY}._start_executor_workers", mentions=("worker_cls",)),
    unless=[Site(f"{_PROXY}.__init__", mentions=("rpc_client",))],
)
def _set_up_queues(set_up: Callable[[], object], proxy: Any) -> object:
    address = f"\0{uuid.uuid4()}"  # upstream's own queues need that rank on this node too
    proxy.worker_cls = functools.partial(_answering_worker, address, proxy.worker_cls)
    question = SimpleNamespace(remote=functools.partial(_ask, address))
    proxy.rpc_client = SimpleNamespace(**{workers._RPC_NAME: lambda: question})
    return set_up()


def _ask(address: str, timeout: float) -> list[Counter[str]]:
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(timeout)
        line.connect(address)
        with line.makefile() as answer:
            return list(map(Counter, json.load(answer)))


def _answering_worker(address: str, make: Callable[..., Worker], *args: object, **kwargs: object) -> Worker:
    worker = make(*args, **kwargs)
    if names.mpi_rank() == 0:
        listener = socket.create_server(address, family=socket.AF_UNIX)
        listener.settimeout(1)
        threading.Thread(target=_answer, args=(listener, worker), name="counts", daemon=True).start()
    return worker


def _answer(listener: socket.socket, worker: Any) -> None:
    with listener:
        while not worker.doing_shutdown:
            with contextlib.suppress(OSError), listener.accept()[0] as line:
                line.sendall(json.dumps(workers._answers(worker)).encode())
