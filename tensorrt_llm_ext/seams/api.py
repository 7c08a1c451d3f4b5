"""What we use of upstream's objects on a request's way in and out. For mypy and the probes, and never run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, Protocol

import torch
from typing_extensions import Self

from .state import EngineState

if TYPE_CHECKING:
    from fastapi import FastAPI
    from fastapi import Response as HttpResponse


class Settings(Protocol):
    """A pydantic model."""

    model_fields_set: set[str]

    def model_copy(self, *, update: Mapping[str, object]) -> Self: ...


class GraphConfig(Settings, Protocol):
    batch_sizes: list[int]


class ParallelConfig(Protocol):
    world_size: int
    cp_size: int
    cp_config: dict[str, object] | None
    enable_attention_dp: bool


class CacheConfig(Protocol):
    enable_block_reuse: bool


class SchedulerConfig(Protocol):
    capacity_scheduler_policy: object


class TransceiverConfig(Protocol):
    backend: str | None


class LlmArgs(Settings, Protocol):
    """`TorchLlmArgs`. Those of another backend have little more than `backend` in common with it."""

    backend: str | None
    orchestrator_type: str | None
    sampler_type: str
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None
    reasoning_parser: str | None
    pipeline_parallel_size: int
    max_batch_size: int
    max_beam_width: int
    max_num_tokens: int | None
    max_seq_len: int | None
    num_postprocess_workers: int
    mm_encoder_only: bool
    disable_overlap_scheduler: bool
    cuda_graph_config: GraphConfig | None
    parallel_config: ParallelConfig
    kv_cache_config: CacheConfig
    scheduler_config: SchedulerConfig
    cache_transceiver_config: TransceiverConfig | None
    speculative_config: object
    torch_compile_config: object
    lora_config: object
    kv_connector_config: object


class Tokenizer(Protocol):
    """Upstream's wrapper round a Hugging Face tokenizer."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...
    def decode(self, token_ids: list[int], **style: bool) -> str: ...


class Guide(Protocol):
    """`GuidedDecodingParams`."""


class Params(Protocol):
    """`SamplingParams`. The core reads more of its fields, alike for both hosts."""

    n: int
    best_of: int | None
    use_beam_search: bool
    beam_width_array: list[int] | None
    max_tokens: int | None
    stop: str | list[str] | None
    bad: str | list[str] | None
    _stop_word_ids: list[list[int]] | None
    _bad_word_ids: list[list[int]] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    prompt_ignore_length: int | None
    no_repeat_ngram_size: int | None
    logits_processor: object
    guided_decoding: Guide | None
    add_special_tokens: bool
    exclude_input_from_output: bool
    detokenize: bool
    skip_special_tokens: bool
    spaces_between_special_tokens: bool


class Llm(Protocol):
    ext: EngineState
    args: LlmArgs
    tokenizer: Tokenizer | None
    input_processor: object
    _hf_model_config: object
    _executor: object

    def generate_async(self, prompt: object, params: Params) -> Result: ...
    def shutdown(self) -> None: ...


class Submission(Protocol):
    """`GenerationRequest`."""

    id: int
    prompt_token_ids: list[int]
    sampling_params: Params
    multimodal_params: object


class Worker(Protocol):
    """`BaseWorker`."""

    engine: object
    result_queue: object
    postproc_queues: object
    _results: dict[int, object]


class Session(Protocol):
    """`MpiSession`."""

    def submit_sync(self, task: Callable[[], object]) -> list[object] | BaseException: ...
    def shutdown(self) -> None: ...


class Payload(Protocol):
    """`LlmResult`. What is set on it takes precedence over the native result that it wraps."""

    is_final: bool
    output_token_ids: list[list[int]]
    finish_reasons: list[object]
    cum_log_probs: list[float]
    log_probs: list[list[dict[int, object]]] | None
    generation_logits: torch.Tensor | None
    #: Ours, and set only where it holds the hypotheses of our search: the prompt that they start with.
    ext_prompt: list[int]


class Response(Protocol):
    client_id: int
    error_msg: str | None
    result: Payload


class Output(Protocol):
    """`CompletionOutput`."""

    token_ids: list[int]
    text: str
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: int | str | None
    #: On a request's first output: what a postprocess worker has made of them all.
    _postprocess_result: object


class Result(Protocol):
    """`GenerationResultBase`, and the classes that add a tokenizer to it."""

    sampling_params: Params
    tokenizer: Tokenizer | None
    outputs: list[Output]
    use_trtllm_sampler: bool
    _outputs: list[Output]
    _done: bool

    def result(self) -> Self: ...
    def abort(self) -> None: ...


class Postprocessed(Protocol):
    """`PostprocWorker.Output`."""

    res: object
    is_final: bool

    def _replace(self, *, res: object) -> Self: ...


class ResponseFormat(Settings, Protocol):
    json_schema: dict[str, object] | None


class HttpRequest(Settings, Protocol):
    """`CompletionRequest` or `ChatCompletionRequest`."""

    prompt_ignore_length: int | None


class Server(Protocol):
    app: FastAPI
    llm: Llm
    use_harmony: bool
    model_config: object
    create_error_response: Callable[..., HttpResponse]
