from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_ENGINE = "_torch.pyexecutor.model_engine:PyTorchModelEngine"
_CACHE = "_torch.pyexecutor.resource_manager:KVCacheManager"

PATCH = Patch(
    name="mixed_widths",
    fault="An engine refuses every request whose beam width is not max_beam_width, plain ones included.",
    report="TensorRT-LLM issue 7368",
    remove_when="the executor schedules, and the engine runs, requests of any width up to max_beam_width",
    requires=("beam_sampler", "pinned_inputs"),
    guarded_by=("admission",),
    relies_on=(
        Seam(
            "_torch.pyexecutor.scheduler:SimpleScheduler.schedule_request",
            mentions=("micro_batch_scheduler",),
        ),
        Seam(
            "_torch.pyexecutor.scheduler:BindMicroBatchScheduler.schedule",
            ("active_requests", "inflight_request_ids"),
            ("max_batch_size", "max_num_tokens"),
        ),
        Seam(
            f"{_ENGINE}._prepare_tp_inputs",
            mentions=("py_batch_idx", "get_last_tokens", "max_beam_num_tokens"),
        ),
        Seam(f"{_CACHE}.copy_batch_block_offsets", mentions=("impl",)),
        Seam(f"{_CACHE}.get_buffers", mentions=("get_primary_pool_data",)),
    ),
    modules=(
        "requests",
        "row_engine",
        "row_scheduler",
        "rows",
        "sampler",
        "sampler_choice",
        "swap",
        "width_outputs",
    ),
)


@PATCH.wraps(f"{_ENGINE}.__init__", mentions=("llm_args", "batch_size"))
def create_engine(original: Callable[..., Any], engine: Any, *, llm_args: Any, **kwargs: Any) -> None:
    if llm_args.max_beam_width == 1 or not trtllm.sampler_choice.takes_over(llm_args):
        return original(engine, llm_args=llm_args, **kwargs)
    original(engine, llm_args=trtllm.row_engine.counting_rows(llm_args), **kwargs)
    trtllm.row_engine.count_requests_again(engine, llm_args)


@PATCH.wraps("_torch.pyexecutor.py_executor_creator:create_py_executor_instance")
def create_executor(original: Callable[..., Any], *, model_engine: Any, sampler: Any, **kwargs: Any) -> Any:
    model_engine.rows = None  # warm-up has no beams
    executor = original(model_engine=model_engine, sampler=sampler, **kwargs)
    if hasattr(model_engine, "has_rows") and trtllm.sampler.sampler_of(executor):
        model_engine.rows = trtllm.rows.Rows(model_engine, executor.kv_cache_manager, sampler)
        scheduler, chunking = executor.scheduler, kwargs["ctx_chunk_config"]
        scheduler.micro_batch_scheduler = trtllm.row_scheduler.RowScheduler(
            scheduler.micro_batch_scheduler, sampler, chunking and chunking[1]
        )
    return executor


@PATCH.wraps("_torch.pyexecutor.py_executor:PyExecutor._validate_request", ("request",), ("max_beam_width",))
def validate_request(original: Callable[..., Any], executor: Any, request: Any) -> None:
    if not getattr(executor.model_engine, "rows", None):
        return original(executor, request)
    # Upstream's other checks follow its width check, so that one has to pass rather than be caught.
    width = min(request.sampling_config.beam_width, executor.max_beam_width)
    with trtllm.swap.Swapped(executor, max_beam_width=width):
        return original(executor, request)


@PATCH.wraps(f"{_ENGINE}.forward", ("scheduled_requests",), ("cuda_graph_runner",))
def forward(
    original: Callable[..., Any], engine: Any, scheduled_requests: Any, *args: Any, **kwargs: Any
) -> Any:
    if not (rows := getattr(engine, "rows", None)):
        return original(engine, scheduled_requests, *args, **kwargs)
    with rows.spread(scheduled_requests) as spread:
        return original(engine, spread, *args, **kwargs)


@PATCH.wraps(
    "_torch.attention_backend.trtllm:TrtllmAttentionMetadata.prepare",
    mentions=("copy_batch_block_offsets", "kv_cache_block_offsets"),
)
def prepare_attention(original: Callable[..., Any], metadata: Any) -> None:
    row_pass = trtllm.rows.current_pass.get()
    if row_pass is None or metadata.kv_cache_manager is None:  # a vision encoder's has no cache
        return original(metadata)
    with row_pass.preparing(metadata):
        return original(metadata)


@PATCH.wraps(
    "_torch.pyexecutor.handle_logits:HandleLogits.__call__",
    ("context_requests", "generation_requests", "logits", "beam_width", "num_context_logits_prefix_sum"),
)
def store_logits(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> None:
    if len(args) < 5 or args[3] == 1 or not any(map(trtllm.requests.has_beams, args[0] + args[1])):
        return original(handler, *args, **kwargs)
    for call in trtllm.width_outputs.logits_by_request(*args[:3], args[4]):
        original(handler, *call, *args[5:], **kwargs)


@PATCH.wraps(
    "_torch.pyexecutor.handle_additional_outputs:HandleAdditionalOutputs.__call__",
    ("context_requests", "generation_requests", "outputs", "beam_width", "num_context_tokens"),
)
def store_additional_outputs(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> None:
    if len(args) < 5 or args[3] == 1 or not any(map(trtllm.requests.has_beams, args[0] + args[1])):
        return original(handler, *args, **kwargs)
    for call in trtllm.width_outputs.outputs_by_request(*args[:3], args[4]):
        original(handler, *call, *args[5:], **kwargs)
