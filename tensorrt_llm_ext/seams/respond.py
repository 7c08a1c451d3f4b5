"""A result's way out: from the executor, perhaps through a postprocess worker, to the caller."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol

from .hooks import Hook, tell, within, wraps
from .scopes import Scope
from .source import EXECUTOR, REQUEST, Site, SourceTree

if TYPE_CHECKING:
    from torch import Tensor

    from .api import Output, Response, Result
    from .engine import Executor, Request
    from .state import ResultState

    class StreamedOutput(Output, Protocol):
        logprobs: list[object]
        prompt_logprobs: list[object]
        #: Where `text_diff` and the others start.
        _last_text_len: int
        _last_token_ids_len: int
        _last_logprobs_len: int
        _incremental_states: object

    class Reader(Result, Protocol):
        ext: ResultState
        _streaming: bool
        _context_logits: Tensor | None

    #: What is sent to the client, then three kinds of metadata.
    Outcome = tuple[object, object, object, object]
    Batches = AsyncIterator[list[object] | None]

_POSTPROCESSOR = "executor.postproc_worker:PostprocWorker"

#: Before the executor answers its active requests.
RESPONDING: Hook[Callable[[Executor], None]] = Hook()
#: The response to send, or None for none.
RESPONSE: Hook[Callable[[Request, Response], Response | None]] = Hook(
    needs=(
        Site(f"{REQUEST}:LlmResult.__getattr__"),
        Site(f"{REQUEST}:LogitsStorage.get", ("all_logits", "exclude_last")),
        Site(
            "executor.result:GenerationResultBase._handle_sequence",
            mentions=("output_token_ids", "cum_log_probs", "log_probs", "use_trtllm_sampler", "_outputs"),
        ),
    )
)
#: With the responses that have gathered since the worker last took any. Disaggregated serving adds Nones.
COLLECTED: Hook[Callable[[list[Response | None]], None]] = Hook()
#: In a postprocess worker: stands for its handling of a response, given its records by client id.
POSTPROCESS: Hook[
    Callable[[dict[int, object], Response, Callable[[], Awaitable[Outcome]]], Awaitable[Outcome]]
] = Hook(
    needs=(
        Site("executor.proxy:GenerationExecutorProxy.dispatch_result_task", mentions=("ErrorResponse",)),
        Site("executor.worker:worker_main", mentions=("ProcessPoolExecutor",)),  # a fork keeps the overlay
    )
)
#: The batches that such a worker sends.
POSTPROCESSED: Hook[Callable[[Batches], Batches]] = Hook()
#: Round a result's reading and decoding of whatever came for it.
READING: Hook[Callable[[Reader, object], Scope]] = Hook("beam_sampler", "whole_answers")
#: Within that: round its taking of tokens and finish reasons, which comes before the text.
TAKING: Hook[Callable[[Reader], Scope]] = Hook()
#: What it should take them from.
RECEIVED: Hook[Callable[[Result, object], object]] = Hook()
#: A result is about to raise this.
RAISING: Hook[Callable[[Exception], None]] = Hook(
    needs=(Site("executor.result:GenerationResult._aresult_step", mentions=("_handle_response",)),)
)


def postprocessor_passes_errors_on(tree: SourceTree) -> bool:
    return tree.has(Site(f"{_POSTPROCESSOR}._mainloop", mentions=("ErrorResponse",)))


@wraps(Site(f"{EXECUTOR}._handle_responses", mentions=("create_response",)), RESPONDING)
def _respond(respond: Callable[..., object], executor: Executor, *args: object, **kwargs: object) -> object:
    tell(RESPONDING, executor)
    return respond(*args, **kwargs)


@wraps(Site(f"{REQUEST}:LlmRequest.create_response", mentions=("LlmResult",)), RESPONSE)
def _create_response(
    create: Callable[..., Response | None], request: Request, *args: object, **kwargs: object
) -> Response | None:
    if (response := create(*args, **kwargs)) is None:  # as at most steps of a request that doesn't stream
        return None
    for change in RESPONSE.handlers:
        if response is not None:
            response = change(request, response)
    return response


@wraps(Site(f"{EXECUTOR}._await_any_response", mentions=("responses",)), COLLECTED)
def _collect(
    collect: Callable[..., list[Response | None]], _: Executor, *args: object, **kwargs: object
) -> list[Response | None]:
    responses = collect(*args, **kwargs)
    tell(COLLECTED, responses)
    return responses


# The last two names show that it returns four values. In 1.1 it returns fewer.
@wraps(
    Site(f"{_POSTPROCESSOR}._handle_input", ("input",), ("_records", "perf_metrics", "disaggregated_params")),
    POSTPROCESS,
)
def _postprocess(handle: Callable[..., Awaitable[Outcome]], worker: Any, input: Any) -> Awaitable[Outcome]:
    call: Callable[[], Awaitable[Outcome]] = functools.partial(handle, input)
    for around in reversed(POSTPROCESS.handlers):
        call = functools.partial(around, worker._records, input.rsp, call)
    return call()


@wraps(Site(f"{_POSTPROCESSOR}._mainloop", mentions=("_handle_input", "Output", "_records")), POSTPROCESSED)
def _make_batches(make: Callable[[], Batches], _: object) -> Batches:
    batches = make()
    for change in POSTPROCESSED.handlers:
        batches = change(batches)
    return batches


@wraps(
    Site(
        "executor.result:DetokenizedGenerationResultBase._handle_response", ("response",), ("_done", "decode")
    ),
    READING,
)
def _read(read: Callable[[object], None], result: Reader, response: object) -> None:
    with within(READING, result, response):
        read(response)


@wraps(
    Site("executor.result:GenerationResultBase._handle_response", ("response",), ("_outputs", "res")),
    *(TAKING, RECEIVED),
)
def _receive(receive: Callable[[object], None], result: Reader, response: object) -> None:
    for change in RECEIVED.handlers:
        response = change(result, response)
    with within(TAKING, result):
        receive(response)


@wraps(
    Site("executor.executor:GenerationExecutor._handle_background_error", ("error",), ("RequestError",)),
    RAISING,
    plain=True,
)
def _raise(raise_any: Callable[..., None], _: object, *args: object, **kwargs: object) -> None:
    try:
        raise_any(*args, **kwargs)
    except Exception as raised:
        tell(RAISING, raised)
        raise
