from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"

PATCH = Patch(
    name="guided_decoding",
    fault=(
        "Guided decoding is refused with beams, is ignored when no backend is configured, and masks the "
        "wrong row beside a request that returns context logits."
    ),
    report="TensorRT-LLM issue 7368",
    remove_when="the guided decoder keeps a matcher per beam",
    requires=("logits_processors",),
    relies_on=(
        Seam(
            "sampling_params:GuidedDecodingParams",
            mentions=("json", "regex", "grammar", "json_object", "structural_tag"),
        ),
        Seam("llmapi.llm_args:BaseLlmArgs", mentions=("guided_decoding_backend",)),
        Seam("_torch.pyexecutor.guided_decoder:GuidedDecoder.execute", ("logits",), ("failed_requests",)),
        *(
            Seam(f"{_EXECUTOR}.{loop}", mentions=("guided_decoder", "add_batch", "execute", "_sample_async"))
            for loop in ("_executor_loop", "_executor_loop_overlap", "_executor_loop_pp")
        ),
    ),
    modules=("sampler", "processing_guide", "processing_requests"),
)


@PATCH.wraps("_torch.pyexecutor.py_executor_creator:create_py_executor")
def create_py_executor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    executor = original(*args, **kwargs)
    if trtllm.sampler.sampler_of(executor) and executor.guided_decoder is not None:
        executor.guided_decoder = trtllm.processing_guide.DeferredGuide(executor.guided_decoder)
    return executor


@PATCH.wraps(
    "executor.base_worker:BaseWorker._enqueue_request",
    ("request",),
    ("_get_guided_decoding_params", "llm_args"),
)
def enqueue_request(
    original: Callable[..., Any], worker: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if trtllm.sampler.sampler_of(worker.engine):
        request = trtllm.processing_requests.with_guide(request, worker.llm_args.guided_decoding_backend)
    return original(worker, request, *args, **kwargs)
