"""What we use of the objects in upstream's executor. These are for mypy and the probes, and never run."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import torch

from .api import LlmArgs
from .state import EngineState, RequestState

Value = TypeVar("Value")


class SamplingConfig(Protocol):
    beam_width: int
    temperature: list[float] | None
    no_repeat_ngram_size: list[int] | None


class LogitsStorage(Protocol):
    seq_length: int
    _storage: torch.Tensor
    _logits_indices: list[tuple[int, int]]

    def get(self, all_logits: bool, exclude_last: bool) -> torch.Tensor | None: ...


class PyResult(Protocol):
    log_probs: object
    context_logits: torch.Tensor | None
    _context_logits: LogitsStorage
    _generation_logits: LogitsStorage

    def set_log_probs(self, log_probs: list[list[object]], cum_log_probs: list[float]) -> None: ...
    def append_context_logits(self, logits: torch.Tensor) -> None: ...


class Request(Protocol):
    """`LlmRequest`."""

    ext: RequestState
    state: object
    sampling_config: SamplingConfig
    py_request_id: int
    parent_request_id: int
    is_child: bool
    seq_slot: int | None
    py_seq_slot: int
    #: Under the overlap scheduler: its slot, while its newest token has yet to reach the host.
    py_batch_idx: int | None
    prompt_len: int
    py_prompt_len: int
    py_orig_prompt_len: int
    max_new_tokens: int
    py_max_new_tokens: int
    max_beam_num_tokens: int
    py_decoding_iter: int
    py_end_id: int | None
    streaming: bool
    is_context_init_state: bool
    is_first_context_chunk: bool
    is_last_context_chunk: bool
    context_current_position: int
    context_chunk_size: int
    context_remaining_length: int
    is_cuda_graph_dummy: bool
    py_return_log_probs: bool
    py_return_context_logits: bool
    py_return_generation_logits: bool
    py_additional_outputs: list[str] | None
    py_logits_post_processors: list[object] | None
    py_multimodal_data: dict[str, object] | None
    guided_decoding_params: object
    py_result: PyResult

    def get_tokens(self, beam: int) -> list[int]: ...
    def get_token(self, beam: int, position: int) -> int: ...
    def get_last_tokens(self, beam: int) -> int: ...
    def get_num_tokens(self, beam: int) -> int: ...
    def add_new_tokens(self, tokens: list[int]) -> None: ...
    def set_finished_reason(self, reason: object, beam: int) -> None: ...


class Batch(Protocol):
    """`ScheduledRequests`."""

    context_requests: list[Request]
    generation_requests: list[Request]

    def all_requests(self) -> list[Request]: ...


class CacheStats(Protocol):
    num_free_blocks_per_window_size: dict[int, int]


class NativeCache(Protocol):
    def get_kv_cache_stats(self) -> CacheStats: ...
    def get_remaining_blocks_to_completion(self, request: Request, window: int) -> int: ...
    def get_cache_block_ids(self, request_id: int, window: int) -> list[list[int]]: ...
    def get_primary_pool_data(self, layer: int) -> torch.Tensor: ...
    def copy_batch_block_offsets(
        self, output: torch.Tensor, ids: list[int], width: int, first: int
    ) -> None: ...


class Cache(Protocol):
    """`KVCacheManager`."""

    impl: NativeCache
    tokens_per_block: int
    head_dim: int
    num_pools: int
    num_kv_heads_per_layer: list[int]
    max_seq_len: int
    max_num_tokens: int
    max_blocks_per_seq: int
    max_attention_window_vec: list[int]
    enable_block_reuse: bool
    kv_cache_pool_mapping: torch.Tensor  # [layers, pool or index in it]
    kv_cache_pool_pointers: torch.Tensor

    def get_num_free_blocks(self) -> int: ...
    def free_resources(self, request: Request) -> None: ...
    def add_dummy_requests(
        self, request_ids: list[int], *, is_gen: bool, use_mrope: bool, max_beam_width: int
    ) -> list[Request]: ...


class AttentionMetadata(Protocol):
    kv_cache_manager: Cache | None
    kv_cache_block_offsets: torch.Tensor  # [pools, rows, key or value, columns]
    cuda_graph_workspace: torch.Tensor | None
    num_contexts: int


class AttentionBackend(Protocol):
    __name__: str
    Metadata: type


class GraphRunner(Protocol):
    enabled: bool
    padding_enabled: bool
    supported_batch_sizes: list[int]


class Ranks(Protocol):
    """`Mapping`."""

    world_size: int
    tp_size: int
    pp_size: int

    def is_first_pp_rank(self) -> bool: ...
    def is_last_pp_rank(self) -> bool: ...


class Communicator(Protocol):
    rank: int
    mapping: Ranks

    def allgather(self, value: Value) -> list[Value]: ...
    def tp_allgather(self, value: Value) -> list[Value]: ...


class Embedding(Protocol):
    num_embeddings: int
    embedding_dim: int
    forward: Callable[[torch.Tensor], torch.Tensor]


class PretrainedConfig(Protocol):
    vocab_size: int

    def get_text_config(self) -> PretrainedConfig: ...


class ModelConfig(Protocol):
    is_generation: bool
    pretrained_config: PretrainedConfig


class Model(Protocol):
    config: PretrainedConfig
    model_config: ModelConfig


class ModelEngine(Protocol):
    """`PyTorchModelEngine`."""

    ext: EngineState
    model: Model
    llm_args: LlmArgs
    mapping: Ranks
    spec_config: object
    use_mrope: bool
    batch_size: int
    max_beam_width: int
    max_num_tokens: int
    max_seq_len: int
    input_ids_cuda: torch.Tensor
    attn_backend: AttentionBackend
    attn_metadata: AttentionMetadata | None
    cuda_graph_runner: GraphRunner
    _cuda_graph_padding_enabled: bool
    get_max_num_sequences: Callable[[], int]


class CapacityScheduler(Protocol):
    def schedule_request(self, active_requests: list[Request]) -> object: ...


class MicroBatchScheduler(Protocol):
    max_batch_size: int
    max_num_tokens: int

    def schedule(
        self, active_requests: list[Request], inflight_request_ids: Container[int]
    ) -> tuple[Sequence[Request], ...]: ...


class Scheduler(Protocol):
    capacity_scheduler: CapacityScheduler
    micro_batch_scheduler: MicroBatchScheduler


class DeviceTensors(Protocol):
    new_tokens: torch.Tensor  # [steps, slots, beams]


class Event(Protocol):
    def synchronize(self) -> None: ...


class SampleState(Protocol):
    #: All that crosses the pipeline ring.
    host: object
    device: DeviceTensors
    sampler_event: Event | None


class Sampler(Protocol):
    """`TorchSampler`."""

    max_num_sequences: int

    def setup_sampler_step(self, batch: Batch, /) -> None: ...
    def sample_async(
        self, batch: Batch, outputs: dict[str, torch.Tensor], context_ends: list[int], resources: object, /
    ) -> SampleState: ...
    def update_requests(self, state: SampleState, resources: object, /) -> None: ...
    def get_cache_indirection(self) -> torch.Tensor | None: ...

    SampleState: type[SampleState]


class GuidedDecoder(Protocol):
    def add_batch(self, batch: Batch, /) -> None: ...
    def execute(self, logits: torch.Tensor, /) -> object: ...


class SlotManager(Protocol):
    slot_mapping: Mapping[int, int]


class SlotResources(Protocol):
    slot_manager: SlotManager


class ResourceManager(Protocol):
    def get_resource_manager(self, kind: object) -> SlotResources: ...


class QueueItem(Protocol):
    id: int


class RequestQueue(Protocol):
    def enqueue_shutdown_request(self) -> None: ...


class Executor(Protocol):
    """`PyExecutor`."""

    ext: EngineState
    model_engine: ModelEngine
    llm_args: LlmArgs
    kv_cache_manager: Cache
    resource_manager: ResourceManager
    scheduler: Scheduler
    sampler: Sampler
    guided_decoder: GuidedDecoder | None
    dist: Communicator
    active_requests: list[Request]
    waiting_queue: Iterable[QueueItem]
    executor_request_queue: RequestQueue
    is_shutdown: bool
    canceled_req_ids: list[int]
    previous_batch: object
    max_beam_width: int
    max_seq_len: int
    max_num_active_requests: int
    enable_attention_dp: bool
    enable_kv_cache_reuse: bool
    _handle_errors: Callable[..., None]

    def _validate_request(self, request: Request) -> None: ...
    def _terminate_request(self, request: Request) -> None: ...
    def _should_exclude_last_generation_logits(self) -> bool: ...


class AllReduce(Protocol):
    mapping: Ranks
    strategy: object


class AllReduceParams(Protocol):
    enable_allreduce: bool | None
    fusion_op: object
