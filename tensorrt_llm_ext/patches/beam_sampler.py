from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
_SAMPLER = "_torch.pyexecutor.sampler"
_REQUEST = "_torch.pyexecutor.llm_request"

PATCH = Patch(
    name="beam_sampler",
    fault=(
        "TorchSampler's beam search ignores length_penalty, early_stopping and the diversity rate, and its "
        "beams don't reach earlier pipeline ranks; the C++ sampler serves one width only."
    ),
    report="TensorRT-LLM issue 7368",
    remove_when="a sampler of upstream's searches as transformers does, at any width and on every rank",
    requires=("worker_startup", "skipped_steps", "single_step_greedy", "pipeline_reuse"),
    relies_on=(
        Seam(
            "_torch.pyexecutor._util:instantiate_sampler",
            ("engine", "llm_args", "mapping"),
            ("max_beam_width",),
        ),
        Seam(f"{_SAMPLER}:SampleState", mentions=("scheduled_requests", "device", "host", "sampler_event")),
        Seam(f"{_SAMPLER}:SampleStateTensors.new_tokens"),
        Seam(
            f"{_SAMPLER}:TorchSampler.sample_async",
            ("scheduled_requests", "model_outputs", "num_context_logits_prefix_sum", "resource_manager"),
        ),
        Seam(f"{_SAMPLER}:TorchSampler.update_requests", ("state", "resource_manager")),
        Seam(f"{_SAMPLER}:TorchSampler.__init__", mentions=("max_num_sequences",)),
        Seam(f"{_SAMPLER}:AsyncWorkerMixin._record_sampler_event"),
        Seam(f"{_EXECUTOR}._forward_step", mentions=("get_cache_indirection",)),
        Seam(f"{_EXECUTOR}._forward_step_inter_pp", mentions=("SampleState", "scheduled_requests")),
        Seam(f"{_EXECUTOR}._handle_errors", ("error_msg", "requests"), ("active_requests",)),
        Seam(f"{_EXECUTOR}._terminate_request", ("request",)),
        Seam(
            "_torch.pyexecutor.request_utils:RequestBroadcaster._collect_py_objects",
            mentions=("py_logits_post_processors",),
        ),
        Seam(f"{_REQUEST}:LlmResult.__getattr__"),
        Seam(f"{_REQUEST}:LogitsStorage.get", ("all_logits", "exclude_last")),
        Seam(
            "executor.result:GenerationResultBase._handle_sequence",
            mentions=("output_token_ids", "cum_log_probs", "log_probs", "use_trtllm_sampler", "_outputs"),
        ),
        Seam("executor.rpc_worker_mixin:RpcWorkerMixin.fetch_responses", mentions=("_response_queue",)),
    ),
    modules=(
        *("sampler", "sampler_choice", "failures", "refusals", "rpc_refusals"),
        *("beam_requests", "beam_responses", "beam_results"),
    ),
)


@PATCH.wraps("executor.executor:GenerationExecutor.create", mentions=("llm_args",))
def create_executor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    trtllm.sampler_choice.warn_if_stepping_aside(kwargs.get("llm_args"))
    return original(*args, **kwargs)


@PATCH.wraps("_torch.pyexecutor.py_executor_creator:instantiate_sampler")
def instantiate_sampler(
    original: Callable[..., Any], engine: Any, llm_args: Any, mapping: Any, **kwargs: Any
) -> Any:
    if not (trtllm.sampler_choice.takes_over(llm_args) and engine.model.model_config.is_generation):
        return original(engine, llm_args, mapping, **kwargs)
    llm_args = trtllm.sampler_choice.asking_for_torch_sampler(llm_args)
    plain = original(engine, llm_args, mapping, **{**kwargs, "max_beam_width": 1})
    return trtllm.sampler.MixedWidthSampler(plain, engine, kwargs["max_beam_width"])


@PATCH.wraps(
    "_torch.pyexecutor.py_executor_creator:create_py_executor", ("llm_args", "checkpoint_dir", "tokenizer")
)
def create_py_executor(
    original: Callable[..., Any],
    llm_args: Any,
    checkpoint_dir: Any = None,
    tokenizer: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    executor = original(llm_args, checkpoint_dir, tokenizer, *args, **kwargs)
    if sampler := trtllm.sampler.sampler_of(executor):
        sampler.use_tokenizer(tokenizer)
    return executor


@PATCH.wraps("llmapi.llm:BaseLLM._prepare_sampling_params", ("sampling_params",), ("_setup",))
def prepare_sampling_params(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    return trtllm.beam_results.readable_params(original(llm, *args, **kwargs), llm)


@PATCH.wraps("executor.base_worker:BaseWorker._enqueue_request", ("request",), ("py_logits_post_processors",))
def enqueue_request(
    original: Callable[..., Any], worker: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if trtllm.sampler.sampler_of(worker.engine):
        request = trtllm.beam_requests.with_search_options(request, worker.engine)
    return original(worker, request, *args, **kwargs)


@PATCH.wraps(f"{_EXECUTOR}._validate_request", ("request",))
def validate_request(original: Callable[..., Any], executor: Any, request: Any) -> None:
    original(executor, request)
    if sampler := trtllm.sampler.sampler_of(executor):
        sampler.admit(request)


@PATCH.wraps(f"{_EXECUTOR}._handle_responses", mentions=("create_response",))
def handle_responses(original: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> Any:
    if sampler := trtllm.sampler.sampler_of(executor):
        trtllm.failures.answer_failed(executor, sampler.failed)
    return original(executor, *args, **kwargs)


@PATCH.wraps(f"{_REQUEST}:LlmRequest.create_response", mentions=("LlmResult",))
def create_response(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    response = original(request, *args, **kwargs)
    if response is not None and hasattr(request, "py_search"):
        return trtllm.beam_responses.with_hypotheses(request, response)
    return response


@PATCH.wraps("executor.result:DetokenizedGenerationResultBase._handle_response", ("response",), ("_done",))
def read_response(original: Callable[..., Any], result: Any, response: Any) -> None:
    if payload := trtllm.beam_results.hypotheses_in(result, response):
        trtllm.beam_results.before_reading(result, payload)
    original(result, response)
    if payload:
        trtllm.beam_results.after_reading(result, payload)


@PATCH.wraps("executor.base_worker:BaseWorker.submit", ("request",), ("_results", "_enqueue_request"))
def submit(original: Callable[..., Any], worker: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    with trtllm.refusals.forgotten_if_refused(worker, request):
        return original(worker, request, *args, **kwargs)


@PATCH.wraps("executor.rpc_worker_mixin:RpcWorkerMixin.submit", ("request",))
def submit_over_rpc(original: Callable[..., Any], worker: Any, request: Any) -> Any:
    with trtllm.rpc_refusals.answered(worker, request):
        return original(worker, request)
