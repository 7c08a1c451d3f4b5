from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
_CACHE = "_torch.pyexecutor.resource_manager:KVCacheManager"

PATCH = Patch(
    name="admission",
    fault=(
        "A request that can never fit blocks the queue for good, and a beam request that finds no free "
        "block, is paused or outgrows a sliding window ends the event loop."
    ),
    report="TensorRT-LLM issue 1339",
    remove_when="the executor refuses what can never fit, and reserves every block that a beam request takes",
    requires=("beam_sampler",),
    relies_on=(
        Seam(
            f"{_EXECUTOR}.__init__", mentions=("max_num_active_requests", "max_seq_len", "kv_cache_manager")
        ),
        Seam(
            f"{_CACHE}.__init__",
            mentions=("max_attention_window_vec", "tokens_per_block", "enable_block_reuse", "max_num_tokens"),
        ),
        Seam(f"{_CACHE}.get_num_free_blocks", mentions=("num_free_blocks_per_window_size",)),
        Seam(f"{_CACHE}.add_dummy_requests", ("request_ids",), ("is_gen", "use_mrope", "max_beam_width")),
        Seam(f"{_CACHE}.free_resources", ("request",)),
        Seam(
            "_torch.pyexecutor.scheduler:SimpleScheduler.schedule_request", mentions=("capacity_scheduler",)
        ),
        Seam(
            "_torch.pyexecutor.scheduler:NoEvictScheduledBlocksManager",
            mentions=("get_remaining_blocks_to_completion",),
        ),
        Seam(
            "_torch.pyexecutor.cuda_graph_runner:CUDAGraphRunner._get_padded_batch",
            mentions=("padding_dummy_request", "padding_enabled", "enabled"),
        ),
        Seam(
            "_torch.pyexecutor.model_engine:PyTorchModelEngine.__init__",
            mentions=("attn_backend", "_cuda_graph_padding_enabled"),
        ),
        Seam("_torch.pyexecutor.config_utils:is_mla"),
        Seam("_torch.pyexecutor._util:create_py_executor_instance", mentions=("ctx_chunk_config",)),
    ),
    modules=("sampler", "admission"),
)


@PATCH.wraps("_torch.pyexecutor.py_executor_creator:create_py_executor_instance")
def create_executor(original: Callable[..., Any], **kwargs: Any) -> Any:
    executor = original(**kwargs)
    if trtllm.sampler.sampler_of(executor):
        trtllm.admission.attach(executor, kwargs["ctx_chunk_config"])
    return executor


@PATCH.wraps("executor.base_worker:BaseWorker._enqueue_request", ("request",), ("max_tokens", "max_seq_len"))
def enqueue_request(
    original: Callable[..., Any], worker: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if capacity := getattr(worker.engine, "capacity", None):
        request = trtllm.admission.admitted(request, capacity)
    return original(worker, request, *args, **kwargs)


@PATCH.wraps("llmapi.llm:BaseLLM._check_arguments", ("prompt_len",), ("max_num_tokens", "RequestError"))
def check_arguments(
    original: Callable[..., Any], llm: Any, prompt_len: int, *args: Any, **kwargs: Any
) -> Any:
    try:
        return original(llm, prompt_len, *args, **kwargs)
    except Exception as error:
        trtllm.admission.explain_long_prompt(error, prompt_len, llm.args.max_seq_len)
        raise


@PATCH.wraps(f"{_EXECUTOR}._fetch_and_activate_new_requests", mentions=("active_requests",))
def activate_requests(original: Callable[..., Any], executor: Any) -> Any:
    new_requests = original(executor)
    if loan := getattr(executor, "padding_loan", None):
        loan.update(new_requests, executor.active_requests)
    return new_requests
