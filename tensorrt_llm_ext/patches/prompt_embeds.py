from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Finding, Patch, Seam, State
from ..overlay.source import SourceTree
from ..prompts.forms import is_embedding_prompt

_ENGINE = "_torch.pyexecutor.model_engine:PyTorchModelEngine"


def _probe(tree: SourceTree) -> Finding | None:
    if tree.file("inputs.prompt_embeds"):
        return Finding(State.ALREADY_UPSTREAM, "it takes the prompt_embeds keys, but not mixed_prompt()")
    return None


PATCH = Patch(
    name="prompt_embeds",
    fault="A text model ignores embeddings in a prompt, or stops on a bare assertion.",
    report="TensorRT-LLM issue 15885",
    remove_when="LLM.generate takes prompt_embeds",
    requires=("worker_startup",),
    probe=_probe,
    relies_on=(
        Seam("inputs.multimodal:MultimodalParams", mentions=("multimodal_input", "multimodal_data")),
        Seam(
            "inputs.multimodal:MultimodalInput",
            mentions=("multimodal_hashes", "multimodal_positions", "multimodal_lengths"),
        ),
        Seam("executor.utils:RequestError"),
        Seam("inputs.registry:DefaultInputProcessor"),
        Seam("llmapi.llm:_TorchLLM._build_model", mentions=("_hf_model_config", "input_processor")),
        Seam(
            "llmapi.llm_args:BaseLlmArgs",
            mentions=(
                "backend",
                "speculative_config",
                "parallel_config",
                "kv_cache_config",
                "scheduler_config",
                "max_seq_len",
                "num_postprocess_workers",
            ),
        ),
        Seam(
            "llmapi.llm_args:TorchLlmArgs",
            mentions=("torch_compile_config", "kv_connector_config", "sampler_type"),
        ),
        Seam("llmapi.llm_args:CapacitySchedulerPolicy.MAX_UTILIZATION"),
        Seam(
            "executor.result:DetokenizedGenerationResultBase._handle_response",
            mentions=("tokenizer", "decode", "decode_incrementally"),
        ),
        Seam(
            "executor.base_worker:BaseWorker._enqueue_request",
            mentions=("multimodal_input", "py_multimodal_data"),
        ),
        Seam(
            "_torch.pyexecutor.request_utils:RequestBroadcaster._collect_py_objects",
            mentions=("py_multimodal_data",),
        ),
        Seam(
            f"{_ENGINE}._prepare_tp_inputs",
            mentions=("context_requests", "context_current_position", "context_chunk_size"),
        ),
        Seam("_torch.pyexecutor.sampler:TRTLLMSampler"),
        Seam("_torch.model_config:ModelConfig.is_generation"),
        Seam("_torch.modules.embedding:Embedding", mentions=("num_embeddings", "embedding_dim", "forward")),
    ),
    modules=("prompt_embeds_engine", "prompt_embeds_submit"),
)


@PATCH.wraps("llmapi.llm:prompt_inputs")
def prompt_inputs(original: Callable[..., Any], inputs: Any) -> Any:
    return inputs if is_embedding_prompt(inputs) else original(inputs)


@PATCH.wraps(
    "llmapi.llm:BaseLLM.generate_async",
    (
        "inputs",
        "sampling_params",
        "lora_request",
        "prompt_adapter_request",
        "streaming",
        "kv_cache_retention_config",
        "disaggregated_params",
    ),
    ("prompt_token_ids",),
)
def submit(
    original: Callable[..., Any],
    llm: Any,
    inputs: Any,
    sampling_params: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not is_embedding_prompt(inputs):
        return original(llm, inputs, sampling_params, *args, **kwargs)
    disaggregated_params = args[4] if len(args) > 4 else kwargs.get("disaggregated_params")
    tokens = trtllm.prompt_embeds_submit.tokens_prompt(llm, inputs, sampling_params, disaggregated_params)
    result = original(llm, tokens, sampling_params, *args, **kwargs)
    trtllm.prompt_embeds_submit.hide_placeholders(llm, result)
    return result


@PATCH.wraps(
    "executor.executor:GenerationExecutor.generate_async", ("prompt_token_ids",), ("multimodal_params",)
)
def send_rows(
    original: Callable[..., Any], executor: Any, prompt_token_ids: Any, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(prompt_token_ids, trtllm.prompt_embeds_submit.TokensWithRows):
        kwargs["multimodal_params"] = prompt_token_ids.multimodal_params
        prompt_token_ids = list(prompt_token_ids)
    return original(executor, prompt_token_ids, *args, **kwargs)


@PATCH.wraps(
    "_torch.pyexecutor.py_executor:PyExecutor._validate_request", ("request",), ("check_token_id_range",)
)
def validate_request(original: Callable[..., Any], executor: Any, request: Any) -> None:
    if not trtllm.prompt_embeds_engine.carries_rows(request):
        return original(executor, request)
    with trtllm.prompt_embeds_engine.admitting(executor, request):
        return original(executor, request)


@PATCH.wraps(f"{_ENGINE}.forward", ("scheduled_requests",))
def forward(
    original: Callable[..., Any], engine: Any, scheduled_requests: Any, *args: Any, **kwargs: Any
) -> Any:
    if not trtllm.prompt_embeds_engine.has_rows(scheduled_requests):
        return original(engine, scheduled_requests, *args, **kwargs)
    with trtllm.prompt_embeds_engine.rows_in_pass(engine, scheduled_requests):
        return original(engine, scheduled_requests, *args, **kwargs)
