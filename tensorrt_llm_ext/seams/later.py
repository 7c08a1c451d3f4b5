"""The forms that seams have taken since 1.3.0rc3, and what makes each look like the one that patches know.

As with the earlier forms, each is chosen by itself. They were read in single files of August 2026 and of 1.4.
Nothing here concerns the preparing of a pass's inputs: to that code a beam is a request like any other.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from . import earlier, forward, names, schedule, startup, submit
from .hooks import Forms, tell
from .source import CACHE, DECODER_RUNNER, ENGINE, EXECUTOR, PYEXECUTOR, Site

if TYPE_CHECKING:
    from .engine import Executor, ModelEngine, Request

_LLM = "llmapi.llm:BaseLLM"
_RESULT = "executor.result:GenerationResultBase"
_SERVER = "serve.openai_server:OpenAIServer"
_SUBMISSION = "executor.request:GenerationRequest"
_WRAPPING_SCHEDULER = f"{PYEXECUTOR}.scheduler:MultimodalScheduler"

#: The earlier forms too.
FORMS = Forms(earlier.FORMS)
_form = FORMS.add


def _alias(path: str, convert: Callable[[Any], object] = lambda value: value) -> property:
    """An attribute that now lies at `path`."""
    owner, _, name = path.rpartition(".")
    return property(
        attrgetter(path),
        lambda self, value: setattr(attrgetter(owner)(self) if owner else self, name, convert(value)),
    )


# The model engine is built in steps, and hands its buffers and its passes to a runner.

_form(
    [f"{ENGINE}.__init__"],
    Site(f"{ENGINE}.__init__", mentions=("llm_args", "_init_from_args")),
    Site(f"{ENGINE}._init_from_args", mentions=("get_runtime_sizes", "batch_size")),
)
_form([], Site(f"{DECODER_RUNNER}.__init__", mentions=("_buffers", "input_ids_cuda"))).adds(
    f"{ENGINE}.input_ids_cuda", _alias("_runner._buffers.input_ids_cuda")
)
_form([], Site(f"{DECODER_RUNNER}._cuda_graph_runner_config", mentions=("use_mrope",))).adds(
    f"{ENGINE}.use_mrope", _alias("cuda_graph_runner.config.use_mrope")
)

_any_batch = _form([f"{ENGINE}.forward"], Site(f"{ENGINE}.forward", ("batch", "resource_manager")))


@_any_batch.wraps(f"{ENGINE}.forward")
def _forward(
    run: Callable[..., object], engine: ModelEngine, batch: Any, *args: object, **kwargs: object
) -> object:
    if not hasattr(batch, "generation_requests"):  # an encoder's packed inputs
        return run(batch, *args, **kwargs)
    return forward.run_pass(run, engine, batch, *args, **kwargs)


# The longest sequence no longer depends on the width, but the memory estimate multiplies by it.

_WINDOWS = f"{CACHE}._validate_and_adjust_attention_windows"
_form(
    [f"{CACHE}.get_max_atten_window_upper_bound", _WINDOWS],
    Site(_WINDOWS, ("max_attention_window_vec", "blocks_per_window", "tokens_per_block", "max_seq_len")),
)
_ESTIMATE = f"{PYEXECUTOR}._util:KvCacheCreator._get_token_num_for_estimation"
_form([], Site(_ESTIMATE, mentions=("_max_beam_width",))).wraps(_ESTIMATE)(startup.estimate)


# Workers are sent no tokenizer. Guides, stop strings and some processors need one there.

_no_tokenizer = _form(
    [],
    Site("executor.proxy:GenerationExecutorProxy._start_executor_workers", mentions=("tokenizer",)),
    names.SITES["load_tokenizer"],
)


@_no_tokenizer.wraps(f"{PYEXECUTOR}.py_executor_creator:create_py_executor")
def _start(
    create: Callable[..., Executor],
    _: None,
    llm_args: Any,
    checkpoint_dir: object = None,
    tokenizer: object = None,
    *args: object,
    **kwargs: object,
) -> Executor:
    ours = tokenizer
    if ours is None and startup.READY.handlers and not llm_args.skip_tokenizer_init:
        ours = llm_args.tokenizer
        if ours is None:  # as the caller's `LLM` loads it
            is_fast = llm_args.tokenizer_mode != "slow"
            ours = names.load_tokenizer(checkpoint_dir, llm_args.trust_remote_code, is_fast)

    def create_as_given(*_: object) -> Executor:
        return create(llm_args, checkpoint_dir, tokenizer, *args, **kwargs)

    return startup.start(create_as_given, None, llm_args, checkpoint_dir, ours)


# A prompt may be read ahead of its submission, as the server does with chats.

_reading_ahead = _form([], Site(f"{_LLM}.preprocess", ("inputs",)))


@_reading_ahead.wraps(f"{_LLM}.preprocess")
def _preprocess(
    read: Callable[..., object], _: object, inputs: object, *args: object, **kwargs: object
) -> object:
    is_ours = any(handler(inputs) for handler in submit.IS_OUR_PROMPT.handlers)
    return inputs if is_ours else read(inputs, *args, **kwargs)  # upstream would fail, or drop the rows


# The server's health no longer follows `is_shutdown`, through which a dead loop is reported.

_health = _form([], Site(f"{_LLM}._check_health", mentions=("check_health",)))


@_health.wraps(f"{_LLM}._check_health")
def _is_healthy(is_healthy: Callable[[], bool], llm: Any) -> bool:
    return is_healthy() and (llm._executor is None or not llm._executor.is_shutdown())


# A multimodal model's scheduler stands round the usual one.

_multimodal = _form([], Site(f"{_WRAPPING_SCHEDULER}.__init__", ("scheduler",)))
for _stage in ("capacity_scheduler", "micro_batch_scheduler"):
    _multimodal.adds(f"{_WRAPPING_SCHEDULER}.{_stage}", _alias(f"scheduler.{_stage}"))


# The batch lists its last chunks, and does so again after block reuse. But it is marked as in flight before.

_MARK = f"{EXECUTOR}._add_inflight_ids"
_marking = _form(
    [_MARK],
    Site(_MARK, ("scheduled_requests",), ("context_requests_last_chunk",)),
    Site(f"{EXECUTOR}._remove_inflight_ids", ("scheduled_requests",)),
)


@_marking.wraps(_MARK)
def _mark_in_flight(mark: Callable[[object], None], executor: Any, scheduled_requests: Any) -> None:
    unused: list[Request] = []  # the loop keeps no list of its own

    def again() -> list[Request]:
        executor._remove_inflight_ids(scheduled_requests)
        mark(scheduled_requests)
        return unused

    mark(scheduled_requests)
    if scheduled_requests.context_requests_chunking:
        tell(schedule.LAST_CHUNKS_LISTED, executor, unused, again)


# `TorchSampler` is the only sampler.

_one_sampler = _form(
    [names.SITES["SamplerType"].target, "sampler_type"],
    Site(f"{PYEXECUTOR}._util:instantiate_sampler", mentions=("TorchSampler",)),
)
_one_sampler.names("SamplerType")({"TorchSampler": "TorchSampler"})
_one_sampler.adds("llmapi.llm_args:TorchLlmArgs.sampler_type", "TorchSampler")

_WHOLE = "_logprobs_reported_cumulatively"
_form(
    [f"{_RESULT}._handle_sequence", "use_trtllm_sampler"],
    Site(f"{_RESULT}._handle_sequence", (), ("output_token_ids", "cum_log_probs", "log_probs", _WHOLE)),
).adds(f"{_RESULT}.use_trtllm_sampler", _alias(_WHOLE))


# A prompt's log-probabilities include that of each next token, which an embedded position doesn't have.

_WORKER = "executor.base_worker"
_next_tokens = _form(
    [], Site(f"{_WORKER}:_compute_pytorch_prompt_logprobs", (), ("compute_logprobs", "prompt_token_ids"))
)


@_next_tokens.wraps(f"{_WORKER}:compute_logprobs")
def _without_placeholders(compute: Callable[..., object], _: None, *args: Any, **kwargs: object) -> object:
    """A placeholder lies past the logits' end, so token 0 stands in for it."""
    if len(args) > 5 and args[2] is not None and args[5] is not None:
        vocab_size = args[2].shape[-1]
        args = (*args[:5], [token if token < vocab_size else 0 for token in args[5]], *args[6:])
    return compute(*args, **kwargs)


# A request's salt is a string, and the server has another name for its `LLM`.

_form([], Site(f"{_SUBMISSION}.__init__", mentions=("cache_salt",))).adds(
    f"{_SUBMISSION}.cache_salt_id", _alias("cache_salt", str)
)
_form([], Site(f"{_SERVER}.__init__", ("generator",))).adds(f"{_SERVER}.llm", _alias("generator"))
