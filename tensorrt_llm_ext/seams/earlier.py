"""The forms that seams had before 1.3, and what makes each look like the one that the patches know.

Each is chosen by itself, from the source: a 1.2 release is a mixture of these and of the later forms.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from . import names, schedule, serve, startup, submit
from .hooks import Forms, tell
from .refusals import refusing
from .scopes import Swapped
from .source import CACHE, ENGINE, EXECUTOR, PYEXECUTOR, REQUEST, SAMPLER, UPSTREAM, Site

if TYPE_CHECKING:
    import torch

    from .api import HttpRequest, Llm, LlmArgs, Params
    from .engine import Batch, Event, Executor, ModelEngine, Request, Sampler

_CREATOR = f"{PYEXECUTOR}.py_executor_creator"
_QUEUE = f"{PYEXECUTOR}.executor_request_queue:ExecutorRequestQueue"
_ESTIMATE = f"{PYEXECUTOR}._util:KvCacheCreator._get_token_num_for_estimation"
_METADATA = "_torch.attention_backend.trtllm:TrtllmAttentionMetadata"
_PROTOCOL = "serve.openai_protocol"
_BACKEND_CONFIG = "pytorch_backend_config"

FORMS = Forms()
_form = FORMS.add

# Settings reach the engine in a config of its own, and at first as keywords too.

_settings = _form(
    [f"{ENGINE}.__init__"],
    Site(
        f"{ENGINE}.__init__",
        mentions=(_BACKEND_CONFIG, "cuda_graph_batch_sizes", "cuda_graph_padding_enabled"),
    ),
    Site(f"{_CREATOR}:create_py_executor", ("llm_args",), ("get_pytorch_backend_config",)),
)
_settings.adds(f"{EXECUTOR}.llm_args", property(attrgetter("model_engine.llm_args")))
_building: ContextVar[LlmArgs] = ContextVar("building")


@_settings.wraps(f"{_CREATOR}:create_py_executor")
def _start(
    start: Callable[..., Executor], _: None, llm_args: LlmArgs, *args: object, **kwargs: object
) -> Executor:
    token = _building.set(llm_args)
    try:
        return startup.start(start, None, llm_args, *args, **kwargs)
    finally:
        _building.reset(token)


@_settings.wraps(f"{ENGINE}.__init__")
def _build_engine(init: Callable[..., None], engine: ModelEngine, **kwargs: Any) -> None:
    given = kwargs.get("llm_args") or _building.get(None)
    if given is None:  # not on behalf of an `LLM`
        return init(**kwargs)

    def init_from(llm_args: LlmArgs) -> None:
        if llm_args is not given:
            sizes = {"batch_size": llm_args.max_batch_size, "max_beam_width": llm_args.max_beam_width}
            kwargs.update({"llm_args": llm_args} if "llm_args" in kwargs else sizes)
            if graphs := llm_args.cuda_graph_config:
                config = kwargs[_BACKEND_CONFIG] = copy.copy(kwargs[_BACKEND_CONFIG])
                config.cuda_graph_batch_sizes = graphs.batch_sizes
                config.cuda_graph_padding_enabled = vars(graphs)["enable_padding"]
        init(**kwargs)
        engine.llm_args = llm_args

    return startup.build_engine(init_from, engine, llm_args=given)


_sampler_settings = _form(
    [f"{PYEXECUTOR}._util:instantiate_sampler"],
    Site(
        f"{PYEXECUTOR}._util:instantiate_sampler",
        ("engine", _BACKEND_CONFIG, "mapping"),
        ("max_beam_width", "sampler_type"),
    ),
)


@_sampler_settings.wraps(f"{_CREATOR}:instantiate_sampler")
def _build_sampler(
    build: Callable[..., Sampler], _: None, engine: ModelEngine, config: object, *args: object, **kwargs: Any
) -> Sampler:
    def build_from(engine: ModelEngine, llm_args: LlmArgs, *args: object, **kwargs: object) -> Sampler:
        with Swapped(config, sampler_type=llm_args.sampler_type):
            return build(engine, config, *args, **kwargs)

    return startup.build_sampler(build_from, None, engine, engine.llm_args, *args, **kwargs)


# The cache that memory is measured with has no block for each row, so large graphs would go unmeasured.

_estimate = _form([_ESTIMATE], Site(_ESTIMATE, mentions=("_tokens_per_block", "_dummy_reqs")))


@_estimate.wraps(_ESTIMATE)
def _tokens_to_measure_with(count: Callable[[], int], creator: Any) -> int:
    engine: ModelEngine = creator._model_engine
    return max(count(), engine.batch_size * creator._tokens_per_block * engine.ext.has_rows)


# The request queue checks widths, with an assertion that ends the loop.

_width_check = _form(
    [f"{EXECUTOR}._validate_request"],
    Site(f"{_QUEUE}._validate_and_filter_requests", mentions=("max_beam_width",)),
    Site(f"{EXECUTOR}._validate_request", ("request",)),
    Site(f"{EXECUTOR}._fetch_and_activate_new_requests", mentions=("_validate_request", "_handle_errors")),
)


class _AnyWidth(int):
    def __eq__(self, width: object) -> bool:
        return isinstance(width, int) and width <= self


@_width_check.wraps(f"{EXECUTOR}.start_worker")
def _start_loop(start: Callable[[], None], executor: Any) -> None:
    if executor.ext.has_rows:  # a wider request has been refused before it comes to the queue
        executor.executor_request_queue.max_beam_width = _AnyWidth(executor.max_beam_width)
    start()


# It also broadcasts the requests, holds those that wait, and lists the aborted ones.

_form(
    [f"{PYEXECUTOR}.request_utils:RequestBroadcaster._collect_py_objects"],
    Site(
        f"{_QUEUE}._handle_request_broadcasting", mentions=("py_logits_post_processors", "py_multimodal_data")
    ),
)
_waiting = _form(
    [f"{EXECUTOR}._handle_canceled_requests", "canceled_req_ids", "waiting_queue"],
    Site(f"{EXECUTOR}._handle_canceled_requests", mentions=("update_waiting_queue", "finish_by_reason")),
    Site(f"{_QUEUE}.update_waiting_queue", mentions=("waiting_queue", "canceled_req_ids")),
)
for _name in ("canceled_req_ids", "waiting_queue", "_should_exclude_last_generation_logits"):
    _waiting.adds(f"{EXECUTOR}.{_name}", property(attrgetter(f"executor_request_queue.{_name}")))
# One that is aborted before its first token has no list of log-probabilities, and reading that would raise.
_waiting.adds(f"{REQUEST}:LogProbStorage.log_probs", None)

_merging = _form(
    [names.SITES["merge_requests_to_llm_requests"].target],
    Site(f"{REQUEST}:executor_request_to_llm_request", ("req_id", "executor_request", "child_req_ids")),
)


@_merging.names("merge_requests_to_llm_requests")
def _merge(items: Iterable[Any], exclude_last_logits: bool) -> list[Request]:
    make = importlib.import_module(f"{UPSTREAM}.{REQUEST}").executor_request_to_llm_request
    parents = [make(item.id, item.request, item.child_req_ids, exclude_last_logits) for item in items]
    return [request for parent in parents for request in (parent, *(parent.child_requests or ()))]


# Every rank schedules for itself, so a batch is final as soon as it is made.

_launching = _form(
    [
        f"{EXECUTOR}.{name}"
        for name in ("_can_queue", "_executor_loop", "_executor_loop_overlap", "_executor_loop_pp")
    ],
    Site(f"{EXECUTOR}._executor_loop_pp", mentions=("_schedule", "prepare_resources")),
    Site(f"{EXECUTOR}._prepare_and_schedule_batch", mentions=("_schedule",)),
)


@_launching.wraps(f"{EXECUTOR}._schedule")
def _schedule(make: Callable[[], tuple[Batch, ...]], executor: Executor) -> tuple[Batch, ...]:
    scheduled = make()
    tell(schedule.SCHEDULED, executor, scheduled[0])
    tell(schedule.LAUNCHING, executor, scheduled[0])
    return scheduled


# Attention fetches its own block offsets, and its graphs share prefill's workspace, which may move.

_form(
    [f"{CACHE}.copy_batch_block_offsets"],
    Site(f"{_METADATA}.prepare", mentions=("impl", "copy_batch_block_offsets")),
)
_FOR_GRAPH = "_torch.attention_backend.interface:AttentionMetadata.create_cuda_graph_metadata"
_workspace = _form(["cuda_graph_workspace"], Site(_METADATA, mentions=("workspace",)), Site(_FOR_GRAPH))
_workspace.adds(f"{_METADATA}.cuda_graph_workspace", None)


@_workspace.wraps(_FOR_GRAPH)
def _for_graph(make: Callable[..., Any], metadata: Any, *args: object, **kwargs: object) -> object:
    made = make(*args, **kwargs)
    if made is not metadata and hasattr(metadata, "cuda_graph_workspace"):
        if made.cuda_graph_workspace is None:
            made.cuda_graph_workspace = made.workspace.new_empty(0)
        made.workspace = metadata.cuda_graph_workspace = made.cuda_graph_workspace
    return made


# The sampler has no worker thread, and records a bare event.

_events = _form(
    [
        f"{SAMPLER}:AsyncWorkerMixin",
        f"{SAMPLER}:AsyncWorkerMixin._record_sampler_event",
        "_record_sampler_event",
    ],
    Site(f"{SAMPLER}:TorchSampler.sample_async", mentions=("Event", "record")),
)
_events.names("AsyncWorkerMixin")(type("NoWorker", (), {}))


def _record_event(_: Sampler) -> Event:
    import torch

    (event := torch.cuda.Event()).record()
    return event


_events.adds(f"{SAMPLER}:TorchSampler._record_sampler_event", _record_event)


# Results: stored logits know whether to leave out their last, and log-probabilities always come whole.

_logits = _form(
    [f"{REQUEST}:LogitsStorage.get"],
    Site(f"{REQUEST}:LogitsStorage.get", ("all_logits",), ("_should_exclude_last",)),
)


@_logits.wraps(f"{REQUEST}:LogitsStorage.get")
def _stored_logits(
    get: Callable[[bool], torch.Tensor], storage: object, all_logits: bool, **given: bool
) -> torch.Tensor:
    with Swapped(storage, **{f"_should_{name}": value for name, value in given.items()}):
        return get(all_logits)


_form(
    ["executor.result:GenerationResultBase._handle_sequence", "use_trtllm_sampler"],
    Site(
        "executor.result:GenerationResultBase._handle_sequence",
        (),
        ("output_token_ids", "cum_log_probs", "log_probs", "_last_logprobs_len"),
    ),
)
_form(
    ["executor.rpc_worker_mixin:RpcWorkerMixin.fetch_responses"],
    Site("executor.rpc_worker:RpcWorker.fetch_responses", (), ("_response_queue",)),
)


# A prompt over `max_num_tokens` is refused with a `ValueError`.

_CHECK = "llmapi.llm:BaseLLM._check_arguments"


@_form([_CHECK], Site(_CHECK, ("prompt_len",), ("max_num_tokens",))).wraps(_CHECK)
def _check(check: Callable[..., None], llm: Llm, prompt_len: int, *args: object, **kwargs: object) -> None:
    with refusing(llm.ext):
        tell(submit.TOKENIZED, llm, prompt_len)
    try:
        check(prompt_len, *args, **kwargs)
    except ValueError as error:
        try:
            tell(submit.CHECK_FAILED, llm, names.RequestError(str(error)), prompt_len)
        except names.RequestError as better:
            error.args = better.args  # callers of this version catch its class
        raise


# The server takes no `json_schema`, and params have no `prompt_ignore_length`.

_form(
    [_FORMAT := f"{_PROTOCOL}:_response_format_to_guided_decoding_params"],
    Site(_FORMAT, ("response_format",)),
)
_READERS = [f"{_PROTOCOL}:{kind}Request.to_sampling_params" for kind in ("Completion", "ChatCompletion")]
_ignoring = _form([*_READERS, "prompt_ignore_length"], *map(Site, _READERS))
_ignoring.adds("sampling_params:SamplingParams.prompt_ignore_length", None)


@functools.cache
def _roomy_params() -> type:
    """`SamplingParams` has slots. An instance of this subclass can take a field more."""
    return type("RoomyParams", (names.SamplingParams,), {"__module__": __name__})  # type: ignore[arg-type]


def __getattr__(name: str) -> type:
    if name != "RoomyParams":  # pickle looks for it here
        raise AttributeError(name)
    return _roomy_params()


def _read_params(read: Callable[..., Any], request: HttpRequest, *args: object, **kwargs: object) -> Params:
    given = read(*args, **kwargs)
    params: Params = object.__new__(_roomy_params())
    for field in dataclasses.fields(given):
        setattr(params, field.name, getattr(given, field.name))
    tell(serve.PARAMS_READ, request, params)
    return params


for _reader in _READERS:
    _ignoring.wraps(_reader)(_read_params)
