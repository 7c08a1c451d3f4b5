from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam
from ..versions import adapters

_ENGINE = "_torch.pyexecutor.model_engine:PyTorchModelEngine"
_RUNNER = "_torch.pyexecutor.cuda_graph_runner:CUDAGraphRunner"

PATCH = Patch(
    name="mixed_widths",
    fault="An engine refuses every request whose beam width is not max_beam_width, plain ones included.",
    report="TensorRT-LLM issue 7368",
    remove_when="the executor schedules, and the engine runs, passes of any width up to max_beam_width",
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
        ),
        Seam("_torch.pyexecutor.cuda_graph_runner:CUDA_GRAPH_DUMMY_REQUEST_ID"),
        Seam(
            f"{_RUNNER}.maybe_get_cuda_graph", mentions=("max_beam_width", "supported_batch_sizes", "graphs")
        ),
        Seam(f"{_RUNNER}.capture", mentions=("max_beam_width",)),
        Seam(
            f"{_RUNNER}._get_padded_batch",
            mentions=(
                "padding_dummy_request",
                "padding_enabled",
                "max_supported_batch_size",
                "is_cuda_graph_dummy",
            ),
        ),
        Seam(
            "_torch.pyexecutor.resource_manager:KVCacheManager.add_dummy_requests",
            ("request_ids",),
            ("is_gen", "use_mrope", "max_beam_width"),
        ),
    ),
    modules=("requests", "sampler", "swap", "width_outputs", "width_passes", "width_turns"),
)


@PATCH.wraps("_torch.pyexecutor.py_executor_creator:create_py_executor_instance")
def create_executor(original: Callable[..., Any], *, model_engine: Any, sampler: Any, **kwargs: Any) -> Any:
    mixes_widths = isinstance(sampler, trtllm.sampler.MixedWidthSampler) and sampler.max_beam_width > 1
    if mixes_widths:
        model_engine.width_passes = trtllm.width_passes.WidthPasses(model_engine)
    executor = original(model_engine=model_engine, sampler=sampler, **kwargs)
    if mixes_widths:
        scheduler = executor.scheduler
        scheduler.micro_batch_scheduler = trtllm.width_turns.RotatingScheduler(
            scheduler.micro_batch_scheduler
        )
    return executor


@PATCH.wraps("_torch.pyexecutor.py_executor:PyExecutor._validate_request", ("request",), ("max_beam_width",))
def validate_request(original: Callable[..., Any], executor: Any, request: Any) -> None:
    if not hasattr(executor.model_engine, "width_passes"):
        return original(executor, request)
    # Upstream's other checks follow its width check, so that one has to pass rather than be caught.
    width = min(request.sampling_config.beam_width, executor.max_beam_width)
    with trtllm.swap.Swapped(executor, max_beam_width=width):
        return original(executor, request)


@PATCH.wraps(f"{_ENGINE}.forward", ("scheduled_requests",), ("cache_indirection_buffer", "cuda_graph_runner"))
def forward(
    original: Callable[..., Any], engine: Any, scheduled_requests: Any, *args: Any, **kwargs: Any
) -> Any:
    if not hasattr(engine, "width_passes"):
        return original(engine, scheduled_requests, *args, **kwargs)
    width = trtllm.requests.pass_width(scheduled_requests)
    if width > 1 and (table := kwargs.get("cache_indirection_buffer")) is not None:
        kwargs["cache_indirection_buffer"] = table[:, :width]
    with engine.width_passes.graphs_at(engine, width):
        return original(engine, scheduled_requests, *args, **kwargs)


@PATCH.wraps(
    f"{_ENGINE}._prepare_tp_inputs",
    ("scheduled_requests",),
    ("max_beam_width", "cache_indirection_attention"),
)
def prepare_inputs(
    original: Callable[..., Any], engine: Any, scheduled_requests: Any, *args: Any, **kwargs: Any
) -> Any:
    if not hasattr(engine, "width_passes"):
        return original(engine, scheduled_requests, *args, **kwargs)
    with engine.width_passes.inputs_for(engine, scheduled_requests):
        return original(engine, scheduled_requests, *args, **kwargs)


@PATCH.wraps(f"{_ENGINE}._create_warmup_request", mentions=("max_beam_width",))
@PATCH.wraps(f"{_ENGINE}._create_cuda_graph_warmup_request", mentions=("max_beam_width",))
def create_warm_up_requests(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(engine, "width_passes"):
        return original(engine, *args, **kwargs)
    with engine.width_passes.warm_up_requests(engine):
        return original(engine, *args, **kwargs)


@PATCH.wraps(
    f"{_ENGINE}._capture_generation_cuda_graphs", ("resource_manager",), ("_cuda_graph_batch_sizes",)
)
def capture_graphs(original: Callable[..., Any], engine: Any, resource_manager: Any) -> None:
    if not hasattr(engine, "width_passes"):
        return original(engine, resource_manager)
    return engine.width_passes.capture_graphs(
        engine, resource_manager, lambda: original(engine, resource_manager)
    )


@PATCH.wraps(f"{_RUNNER}.get_graph_key")
def graph_key(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    key = original(runner, *args, **kwargs)
    return adapters.graph_key_at(key, runner.max_beam_width) if runner.config.max_beam_width > 1 else key


@PATCH.wraps(
    "_torch.pyexecutor.handle_logits:HandleLogits.__call__",
    ("context_requests", "generation_requests", "logits", "beam_width", "num_context_logits_prefix_sum"),
)
def store_logits(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> None:
    if len(args) < 5 or not args[0]:  # only context requests can differ from the pass's width
        return original(handler, *args, **kwargs)
    for call in trtllm.width_outputs.logits_by_width(*args[:5]):
        original(handler, *call, *args[5:], **kwargs)


@PATCH.wraps(
    "_torch.pyexecutor.handle_additional_outputs:HandleAdditionalOutputs.__call__",
    ("context_requests", "generation_requests", "outputs", "beam_width"),
    ("append_additional_generation_outputs",),
)
def store_additional_outputs(original: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> None:
    original(handler, *args, **kwargs)
    if len(args) >= 4:
        trtllm.width_outputs.retile_additional_outputs(args[0], args[3])
