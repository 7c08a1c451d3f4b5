from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

PATCH = Patch(
    name="guided_decoding",
    fault=(
        "Guided decoding is refused with beams, is ignored when no backend is configured, compiles in "
        "the engine's loop, knows only one end token, and masks the wrong row beside a request that returns "
        "context logits."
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
        Seam("_torch.pyexecutor.py_executor:PyExecutor.__init__", mentions=("guided_decoder", "llm_args")),
    ),
    modules=("sampler", "processing_guide", "processing_requests", "processing_submit"),
)


@PATCH.wraps("_torch.pyexecutor.py_executor_creator:create_py_executor")
def create_py_executor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    executor = original(*args, **kwargs)
    if sampler := trtllm.sampler.sampler_of(executor):
        trtllm.processing_guide.take_over(executor, sampler.vocabulary)
    return executor


@PATCH.wraps("llmapi.llm:BaseLLM._prepare_sampling_params", ("sampling_params",))
def prepare_sampling_params(original: Callable[..., Any], llm: Any, *args: Any, **kwargs: Any) -> Any:
    return trtllm.processing_submit.with_compiled_guide(original(llm, *args, **kwargs), llm)


@PATCH.wraps("serve.openai_server:OpenAIServer.register_routes", mentions=("add_api_route", "use_harmony"))
def register_routes(original: Callable[..., Any], server: Any) -> None:
    trtllm.processing_guide.compile_ahead_of_routes(server)
    original(server)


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
