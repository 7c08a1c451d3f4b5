from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
_REQUEST = "_torch.pyexecutor.llm_request"

PATCH = Patch(
    name="logits_processors",
    fault=(
        "A logits processor sees beam 0 only, a token late under the overlap scheduler, and can edit another "
        "request's row; one that raises or can't be pickled ends the engine."
    ),
    report="TensorRT-LLM issues 1680 and 7368",
    remove_when="processors get every beam's own row and history, keep state per beam, and fail alone",
    requires=("beam_sampler",),
    relies_on=(
        Seam("_torch.distributed.ops:allgather", ("input", "mapping", "dim")),
        Seam("_torch.distributed.communicator:Distributed.tp_allgather", ("obj",)),
        Seam(f"{_EXECUTOR}.__init__", mentions=("dist", "guided_decoder")),
        Seam(f"{_EXECUTOR}._forward_step", mentions=("gather_context_logits",)),
        Seam(f"{_REQUEST}:LlmRequest.__init__", mentions=("py_orig_prompt_len", "py_return_context_logits")),
        Seam(f"{_REQUEST}:PyResult.append_context_logits", mentions=("_context_logits",)),
        Seam(f"{_REQUEST}:LogitsStorage.append", mentions=("_storage", "_logits_indices")),
    ),
    modules=("sampler", "processing", "processing_requests", "processing_submit"),
)


@PATCH.wraps("llmapi.llm:BaseLLM._prepare_sampling_params", ("sampling_params",))
def prepare_sampling_params(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    return trtllm.processing_submit.with_packed_processors(original(llm, *args, **kwargs), llm)


@PATCH.wraps("executor.base_worker:BaseWorker._enqueue_request", ("request",), ("logits_processor",))
def enqueue_request(
    original: Callable[..., Any], worker: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(worker, trtllm.processing_requests.with_plan(request, worker.engine), *args, **kwargs)


@PATCH.wraps(f"{_EXECUTOR}._validate_request", ("request",))
def validate_request(original: Callable[..., Any], executor: Any, request: Any) -> None:
    original(executor, request)
    if trtllm.sampler.sampler_of(executor):
        trtllm.processing.admit(executor, request)


@PATCH.wraps(
    f"{_EXECUTOR}._sample_async",
    ("scheduled_batch", "batch_outputs"),
    ("context_chunk_size", "py_return_context_logits", "logits"),
)
def sample_async(
    original: Callable[..., Any], executor: Any, scheduled_batch: Any, batch_outputs: Any
) -> Any:
    ours = batch_outputs is not None and trtllm.sampler.sampler_of(executor)
    if not (ours and trtllm.processing.is_needed(executor, scheduled_batch)):
        return original(executor, scheduled_batch, batch_outputs)
    with trtllm.processing.processed(executor, scheduled_batch, batch_outputs):
        return original(executor, scheduled_batch, batch_outputs)
