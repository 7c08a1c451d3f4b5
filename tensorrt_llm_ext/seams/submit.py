"""A request's way in: through the caller's `LLM`, then through the worker that receives it.

A handler refuses a request by raising `ValueError` or `TypeError`. It never changes the caller's objects.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

from .hooks import Hook, tell, wraps
from .refusals import refusing
from .source import PYEXECUTOR, Site

if TYPE_CHECKING:
    from .api import Llm, Params, Result, Submission, Worker
    from .engine import Executor

    class AllParams(Params, Protocol):
        temperature: float | None
        min_tokens: int | None
        stop_token_ids: list[int] | None
        ignore_eos: bool
        include_stop_str_in_output: bool
        logprobs: int | None
        prompt_logprobs: int | None
        return_context_logits: bool

    class WholeSubmission(Submission, Protocol):
        streaming: bool
        cache_salt_id: int | None


_LLM = "llmapi.llm:BaseLLM"
_ENQUEUE = "executor.base_worker:BaseWorker._enqueue_request"

#: Whether this is a prompt in a form that upstream doesn't know, and should leave as it is.
IS_OUR_PROMPT: Hook[Callable[[object], bool]] = Hook()
#: The params to use, before upstream has looked at them.
GIVEN_PARAMS: Hook[Callable[[Llm, AllParams], AllParams]] = Hook()
#: The prompt to submit, given the prompt, its params, and whether it is disaggregated.
PROMPT: Hook[Callable[[Llm, object, Params | None, bool], object]] = Hook()
#: With the prompt as the caller gave it.
SUBMITTED: Hook[Callable[[Llm, object, Result], None]] = Hook()
#: The params to use, once upstream has completed them.
PARAMS: Hook[Callable[[Llm, Params], Params]] = Hook(
    "beam_sampler", "logits_processors", "guided_decoding", "penalties"
)
#: With the number of the prompt's tokens, before upstream's own checks.
TOKENIZED: Hook[Callable[[Llm, int], None]] = Hook()
#: Upstream's own checks have raised, for a prompt of that length. A handler may raise a better error.
CHECK_FAILED: Hook[Callable[[Llm, Exception, int], None]] = Hook()
#: The `MultimodalParams` that these prompt ids bring with them, or None.
ATTACHMENT: Hook[Callable[[list[int]], object]] = Hook(
    needs=(
        Site(_ENQUEUE, mentions=("multimodal_input", "py_multimodal_data")),
        Site(
            f"{PYEXECUTOR}.request_utils:RequestBroadcaster._collect_py_objects",
            mentions=("py_multimodal_data",),
        ),
    )
)
#: In the worker: the request to enqueue. Fields become processors, those become one plan, and the limits are
#: checked while the request still has the width that it asked for.
ENQUEUE: Hook[Callable[[Executor, Submission], Submission]] = Hook(
    "self_check", "penalties", "guided_decoding", "logits_processors", "admission", "beam_sampler"
)
#: After those, for fields that they all may read, and that the native request is not to get.
HANDING_OVER: Hook[Callable[[Executor, WholeSubmission], Submission]] = Hook("whole_answers", "penalties")
#: Upstream's part has raised. A handler may raise a better error.
HANDOVER_FAILED: Hook[Callable[[Worker, Exception], None]] = Hook()
#: In the worker: enqueueing has raised.
NOT_ENQUEUED: Hook[Callable[[Worker, Submission, Exception], None]] = Hook()


@wraps(Site("llmapi.llm:prompt_inputs"), IS_OUR_PROMPT)
def _read_prompt(read: Callable[[object], object], _: None, inputs: object) -> object:
    return inputs if any(is_ours(inputs) for is_ours in IS_OUR_PROMPT.handlers) else read(inputs)


_BEFORE_DISAGGREGATED = ("lora_request", "prompt_adapter_request", "streaming", "kv_cache_retention_config")


@wraps(
    Site(
        f"{_LLM}.generate_async",
        ("inputs", "sampling_params", *_BEFORE_DISAGGREGATED, "disaggregated_params"),
    ),
    *(PROMPT, SUBMITTED),
)
def _submit(
    submit: Callable[..., Result],
    llm: Llm,
    inputs: object,
    sampling_params: Params | None = None,
    *args: object,
    **kwargs: object,
) -> Result:
    given, index = inputs, len(_BEFORE_DISAGGREGATED)
    disaggregated = (args[index] if len(args) > index else kwargs.get("disaggregated_params")) is not None
    with refusing(llm.ext):
        for change in PROMPT.handlers:
            inputs = change(llm, inputs, sampling_params, disaggregated)
    result = submit(inputs, sampling_params, *args, **kwargs)
    tell(SUBMITTED, llm, given, result)
    return result


@wraps(Site(f"{_LLM}._prepare_sampling_params", ("sampling_params",), ("_setup",)), GIVEN_PARAMS, PARAMS)
def _complete_params(
    complete: Callable[..., Params], llm: Llm, sampling_params: AllParams | None = None
) -> Params:
    if sampling_params is not None:
        with refusing(llm.ext):
            for check in GIVEN_PARAMS.handlers:
                sampling_params = check(llm, sampling_params)
    params = complete(sampling_params)
    with refusing(llm.ext):
        for change in PARAMS.handlers:
            params = change(llm, params)
    return params


@wraps(
    Site(f"{_LLM}._check_arguments", ("prompt_len",), ("max_num_tokens", "RequestError")),
    TOKENIZED,
    CHECK_FAILED,
)
def _check(check: Callable[..., None], llm: Llm, prompt_len: int, *args: object, **kwargs: object) -> None:
    with refusing(llm.ext):
        tell(TOKENIZED, llm, prompt_len)
    try:
        check(prompt_len, *args, **kwargs)
    except Exception as error:
        tell(CHECK_FAILED, llm, error, prompt_len)
        raise


@wraps(
    Site(
        "executor.executor:GenerationExecutor.generate_async", ("prompt_token_ids",), ("multimodal_params",)
    ),
    ATTACHMENT,
)
def _send(
    send: Callable[..., object], _: object, prompt_token_ids: list[int], *args: object, **kwargs: object
) -> object:
    for attachment in ATTACHMENT.handlers:
        if (found := attachment(prompt_token_ids)) is not None:
            prompt_token_ids, kwargs["multimodal_params"] = list(prompt_token_ids), found
    return send(prompt_token_ids, *args, **kwargs)


@wraps(
    Site(_ENQUEUE, ("request",), ("py_logits_post_processors", "max_tokens", "embedding_bias")),
    *(ENQUEUE, HANDING_OVER, HANDOVER_FAILED),
)
def _enqueue(
    enqueue: Callable[..., int], worker: Any, request: Submission, *args: object, **kwargs: object
) -> int:
    if state := getattr(worker.engine, "ext", None):  # the C++ executor has none
        with refusing(state):
            for change in ENQUEUE.handlers:
                request = change(worker.engine, request)
            for strip in HANDING_OVER.handlers:
                request = strip(worker.engine, cast("WholeSubmission", request))
    try:
        return enqueue(request, *args, **kwargs)
    except Exception as error:
        tell(HANDOVER_FAILED, worker, error)
        raise


@wraps(
    Site("executor.base_worker:BaseWorker.submit", ("request",), ("_results", "_enqueue_request")),
    NOT_ENQUEUED,
)
def _receive(
    receive: Callable[..., object], worker: Worker, request: Submission, *args: object, **kwargs: object
) -> object:
    try:
        return receive(request, *args, **kwargs)
    except Exception as error:
        tell(NOT_ENQUEUED, worker, request, error)
        raise
